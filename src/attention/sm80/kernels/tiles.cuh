// Tiles of 16-bit elements: into shared memory, from there as operands, and out of registers.
//
// An operand is a function of (i, step). As a left one it returns the 16 x 16 square of strip i and
// terms 16 step on, and as a right one two 16 x 8 halves of the result's columns 16 i on.
#pragma once

#include "attention/sm80/kernels/rows.cuh"
#include "device/memory.cuh"
#include "device/mma.cuh"
#include "device/tile.cuh"

namespace keel::attention::sm80 {

// Consecutive rows of a tensor, padded with zeros in both directions.
template <int kRows, Tiling kTiling>
class SharedRows {
 public:
  // The whole block copies. Eight neighbouring threads take a row of a panel, a line of the cache.
  KEEL_DEVICE void start_loading(const Matrices& from, Row first) {
    constexpr int kRowsAtOnce = kTiling.threads() / 8;
    const int row = threadIdx.x / 8;
    const int column = threadIdx.x % 8 * kChunkColumns;
    if (kRows < kRowsAtOnce && row >= kRows) return;
    const u32 target = tile_.address(row, column);
    const u16* source = start_of<u16>(from.tensor, first.moved(row)) + column;
    const int rows_left = from.rows - first.index - row;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
#pragma unroll
      for (int across = 0; across < kTiling.width; across += kPanelColumns) {
        start_copy<16>((down < rows_left) & (column + across < from.columns),
                       moved(target, down, across), source + across);
      }
      source += kRowsAtOnce * from.tensor.strides[2];
    }
  }

  // The terms are columns.
  KEEL_DEVICE auto rows_as_left(int first_row) const {
    const u32 start = tile_.address(first_row + lane_index() % 16, lane_index() / 16 * 8);
    return [=](int i, int step) { return load_fragments(moved(start, 16 * i, 16 * step)); };
  }

  KEEL_DEVICE auto rows_as_right(int first_row) const {
    const int lane = lane_index();
    const u32 start = tile_.address(first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
    return [=](int i, int step) { return load_fragments(moved(start, 16 * i, 16 * step)); };
  }

  // The terms are rows. `first_column` is a multiple of the result's width.
  KEEL_DEVICE auto columns_as_right(int first_column) const {
    const u32 start = tile_.address(lane_index() % 16, first_column + lane_index() / 16 * 8);
    return
        [=](int i, int step) { return load_transposed_fragments(moved(start, 16 * step, 16 * i)); };
  }

 private:
  // By a multiple of 8 rows, and by columns whose bits the address's own column lacks.
  KEEL_DEVICE static u32 moved(u32 address, int rows, int columns) {
    return (address ^ (columns % kPanelColumns * 2)) +
           (columns / kPanelColumns * kRows + rows) * kPanelRowBytes;
  }

  SharedTile<kRows, kTiling.width> tile_;
};

// A matrix that warps hand to each other. Each 8 x 8 block is contiguous, so no access to it has a
// bank conflict, however narrow the matrix.
template <int kRows, int kColumns>
class SharedSquares {
 public:
  template <int kWide>
  KEEL_DEVICE void store(u32 first_row, u32 first_column, const Fragment<kWide>& strip) {
#pragma unroll
    for (int i = 0; i < kWide / 4; ++i) {
      pairs_[first_row / 16][first_column / 16 + i / 4][i % 4][lane_index()] = strip.pairs[i];
    }
  }

  KEEL_DEVICE auto rows_as_left(u32 first_row) const {
    const u32 start = shared_address(pairs_[first_row / 16]) + 16 * lane_index();
    return [=](int i, int step) { return load_fragments(moved(start, i, step)); };
  }

  // Transposing a square also swaps the blocks off its diagonal.
  KEEL_DEVICE auto columns_as_left(u32 first_column) const {
    const int lane = lane_index();
    const u32 start = shared_address(pairs_[0][first_column / 16]) +
                      16 * (lane / 8 % 2 * 16 + lane / 16 * 8 + lane % 8);
    return [=](int i, int step) { return load_transposed_fragments(moved(start, step, i)); };
  }

 private:
  KEEL_DEVICE static u32 moved(u32 address, int down, int across) {
    return address + (down * kColumns / 16 + across) * sizeof(u32[4][kWarpSize]);
  }

  alignas(16) u32 pairs_[kRows / 16][kColumns / 16][4][kWarpSize];
};

template <int kStrips, int kColumns>
KEEL_DEVICE auto as_left(const Fragment<kColumns> (&strips)[kStrips]) {
  return [&](int i, int step) {
    const u32* pairs = strips[i].pairs + 4 * step;
    return uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
  };
}

// A warp adds a product of `kTerms` terms. Evenly among its steps, it also does `chore(i)` for each
// i below `kChores`.
template <class Element, int kTerms, int kChores = 0, int kStrips, int kColumns,
          class Chore = void (*)(int)>
KEEL_DEVICE void add_product(Accumulator<kColumns> (&sums)[kStrips], auto left, auto right,
                             Chore chore = {}) {
  constexpr int kSteps = kTerms / 16;
  constexpr int kSquares = kColumns / 16;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    // Grids have one row, so this is never taken. Without a branch, ptxas gathers the chores again.
    if (kChores > 0 && step > 0 && blockIdx.y == step) break;
    uint4 lefts[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) lefts[strip] = left(strip, step);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const uint4 halves = right(square, step);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        auto* blocks = reinterpret_cast<float (*)[4]>(sums[strip].values) + 2 * square;
        mma<Element>(blocks[0], lefts[strip], {halves.x, halves.y});
        mma<Element>(blocks[1], lefts[strip], {halves.z, halves.w});
      }
    }
    if constexpr (kChores > 0) {
#pragma unroll
      for (int i = 0; i < kChores; ++i) {
        if (i * kSteps / kChores == step) chore(i);
      }
    }
  }
}

// Word j of lane t and word t of lane j change places, in each quad.
KEEL_DEVICE uint4 transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool is_upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u32& lower = words[i * (3 - bit)];
      u32& upper = words[i * (3 - bit) + bit];
      const u32 received = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
      lower = is_upper ? received : lower;
      upper = is_upper ? upper : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// A warp rounds a strip and writes the part of it that exists, 16 bytes from a lane at a time.
template <class Element, int kColumns>
KEEL_DEVICE void store_strip(const Matrices& to, Row first, int first_column,
                             const Accumulator<kColumns>& strip) {
  static_assert(kColumns % 32 == 0);
  const Fragment<kColumns> rounded = narrow<Element>(strip);
  const int column = first_column + lane_index() % 4 * kChunkColumns;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = first.moved(strip.first_row() + 8 * half);
    u16* start = start_of<u16>(to.tensor, row) + column;
#pragma unroll
    for (int across = 0; across < kColumns; across += 32) {
      const u32* pairs = rounded.pairs + across / 4 + half;
      u32 words[4] = {pairs[0], pairs[2], pairs[4], pairs[6]};
      const uint4 chunk = transpose_in_quad(words);
      if ((row.index < to.rows) & (column + across < to.columns)) {
        *reinterpret_cast<uint4*>(start + across) = chunk;
      }
    }
  }
}

}  // namespace keel::attention::sm80
