// Tiles of 16-bit elements: into shared memory, and from there as operands.
//
// An operand is a function of (i, step). As a left one it returns the 16 x 16 square of strip i and
// terms 16 step on, and as a right one two 16 x 8 halves of the result's columns 16 i on.
#pragma once

#include "attention/sm80/kernels/stages.cuh"
#include "device/memory.cuh"
#include "device/mma.cuh"
#include "device/tile.cuh"

namespace keel::attention::sm80 {

// Consecutive rows of a tensor, padded with zeros in both directions.
template <int kRows, int kWidth, Tiling kTiling>
class SharedRows {
 public:
  // The whole block copies. Eight neighbouring threads take a row of a panel, a line of the cache.
  KEEL_DEVICE void start_loading(const Matrices& from, const auto& rows) {
    constexpr int kRowsAtOnce = kTiling.threads() / 8;
    const int row = threadIdx.x / 8;
    const int column = threadIdx.x % 8 * kChunkColumns;
    if (kRows < kRowsAtOnce && row >= kRows) return;
    const u32 target = tile_.address(row, column);
    auto [source, exists] = find_row<const u16>(from.tensor, rows, row);
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
      if constexpr (requires { rows.count; }) {
        if (down > 0) source += kRowsAtOnce * from.tensor.strides[2];
        exists = down < rows.count - row;
      } else if (down > 0) {
        const auto next = find_row<const u16>(from.tensor, rows, row + down);
        source = next.start;
        exists = next.exists;
      }
#pragma unroll
      for (int across = 0; across < kWidth; across += kPanelColumns) {
        start_copy<16>(exists & (column + across < from.columns), moved(target, down, across),
                       source + column + across);
      }
    }
  }

  template <class Operands>
  KEEL_DEVICE void load_float8(const Matrices& from, const auto& rows, float scale) {
    for_each_run_of_codes<uint4, kRows, kWidth, kTiling.threads()>(
        from, rows, [&](int row, int column, uint4 codes) {
          dequantize_into<Operands>(tile_, row, column, codes, scale);
        });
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

  // The terms are rows. `first_column` is a multiple of the result's width, `kColumns`.
  template <int kColumns>
  KEEL_DEVICE auto columns_as_right(int first_column) const {
    const int row = lane_index() % 16;
    const int column = first_column + lane_index() / 16 * 8;
    const u32 start = tile_.address(row, column);
    constexpr bool kMovesFreely =
        kColumns == kWidth || kColumns % kPanelColumns == 0 || kPanelColumns % kColumns == 0;
    return [=, this](int i, int step) {
      return load_transposed_fragments(
          kMovesFreely ? moved(start, 16 * step, 16 * i)
                       : moved(tile_.address(row, column + 16 * i), 16 * step, 0));
    };
  }

 private:
  // By a multiple of 8 rows, and by columns whose bits the address's own column lacks.
  KEEL_DEVICE static u32 moved(u32 address, int rows, int columns) {
    return (address ^ (columns % kPanelColumns * 2)) +
           (columns / kPanelColumns * kRows + rows) * kPanelRowBytes;
  }

  SharedTile<kRows, kWidth> tile_;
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

}  // namespace keel::attention::sm80
