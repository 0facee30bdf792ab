// Matrices in shared memory and in registers, in the layouts that TMA and wgmma use.
#pragma once

#include "device/arithmetic.cuh"
#include "device/mma.cuh"
#include "device/warp.cuh"

namespace keel::device {

inline constexpr int kChunkColumns = 8;   // Of 16 bits, in the widest access.
inline constexpr int kPanelColumns = 64;  // Of 16 bits: the span of the 128-byte swizzle.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpgroupRows = kWarpsPerGroup * kWarpRows;

// Adds to `sum` the products of two chunks of 16-bit elements, in order.
template <class Element>
KEEL_DEVICE float add_products(float sum, uint4 left, uint4 right) {
  struct Chunk {
    Element elements[kChunkColumns];
  };
  const auto a = __builtin_bit_cast(Chunk, left);
  const auto b = __builtin_bit_cast(Chunk, right);
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) sum += float(a.elements[i]) * float(b.elements[i]);
  return sum;
}

// A matrix of 16-bit elements, cut into panels of 64 columns. In each row of a panel, the index of
// a 16-byte chunk is XORed with the row's last three bits, which spreads a column over all banks.
// The last panel may be partly padding, which no product reads.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static_assert(kColumns % 16 == 0 && kRows % 8 == 0);

  u16 panels[kPanels][kRows][kPanelColumns];

  // `column` is a multiple of 8.
  KEEL_DEVICE u32 address(u32 row, u32 column) const {
    const u32 chunk = (column % kPanelColumns / kChunkColumns) ^ (row % 8);
    return shared_address(this) + (column / kPanelColumns * kRows + row) * kPanelRowBytes +
           chunk * 16;
  }
};

// A thread's share of a warp's 16 x `kColumns` float32 matrix. It spans two rows 8 apart, and two
// neighbouring columns in every 8. Four neighbouring lanes, a quad, cover a row.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;

  float values[kSize];

  KEEL_DEVICE float& operator[](int i) { return values[i]; }
  KEEL_DEVICE float operator[](int i) const { return values[i]; }

  // Element i lies at (first_row() + row_offset(i), first_column() + column_offset(i)).
  KEEL_DEVICE static int first_row() { return lane_index() / 4; }
  KEEL_DEVICE static int first_column() { return lane_index() % 4 * 2; }
  KEEL_DEVICE static constexpr int which_row(int i) { return i / 2 % 2; }
  KEEL_DEVICE static constexpr int row_offset(int i) { return which_row(i) * 8; }
  KEEL_DEVICE static constexpr int column_offset(int i) { return i / 4 * 8 + i % 2; }

  KEEL_DEVICE void scale_rows(float upper, float lower) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= which_row(i) == 0 ? upper : lower;
  }

  template <int kCount>
  KEEL_DEVICE Accumulator<kCount> columns(int first) const {
    Accumulator<kCount> part;
#pragma unroll
    for (int i = 0; i < part.kSize; ++i) part[i] = values[first / 2 + i];
    return part;
  }
};

// An Accumulator in memory, in the order that makes a warp's accesses contiguous.
template <int kColumns>
using Chunks = float4[kColumns / 8][kWarpSize];

template <int kColumns>
KEEL_DEVICE void write_chunks(Chunks<kColumns>& to, const Accumulator<kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 4) {
    to[i / 4][lane_index()] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

template <int kColumns>
KEEL_DEVICE Accumulator<kColumns> read_chunks(const Chunks<kColumns>& from) {
  struct {
    float4 chunks[kColumns / 8];
  } own;
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) own.chunks[i] = from[i][lane_index()];
  return __builtin_bit_cast(Accumulator<kColumns>, own);
}

// Adds the first `columns` atomically to Chunks in global memory.
template <int kColumns>
KEEL_DEVICE void add_chunks(float4 (*to)[kWarpSize], const Accumulator<kColumns>& sums,
                            int columns) {
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 4) {
    if (sums.column_offset(i) >= columns) break;
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&to[i / 4][lane_index()]),
                 "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]));
  }
}

// The same elements rounded to 16 bits, which is also how wgmma takes a left operand.
template <int kColumns>
struct Fragment {
  static constexpr int kSteps = kColumns / 16;

  u32 pairs[kColumns / 4];
};

template <class Element, int kColumns>
KEEL_DEVICE Fragment<kColumns> narrow(const Accumulator<kColumns>& wide) {
  Fragment<kColumns> fragment;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    fragment.pairs[i] = Element::pack(wide[2 * i], wide[2 * i + 1]);
  }
  return fragment;
}

template <class Element, int kColumns>
KEEL_DEVICE Accumulator<kColumns> widen(const Fragment<kColumns>& fragment) {
  Accumulator<kColumns> wide;
#pragma unroll
  for (int i = 0; i < wide.kSize; ++i) {
    wide[i] = float(Element{u16(fragment.pairs[i / 2] >> i % 2 * 16)});
  }
  return wide;
}

// A warp writes the 16 rows of `tile` from `first_row` on.
template <int kRows, int kTileColumns, int kColumns>
KEEL_DEVICE void store_fragment(SharedTile<kRows, kTileColumns>& tile, int first_row,
                                const Fragment<kColumns>& fragment, int lane = lane_index()) {
  static_assert(kColumns <= kTileColumns);
#pragma unroll
  for (int step = 0; step < fragment.kSteps; ++step) {
    const u32* pairs = fragment.pairs + 4 * step;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     tile.address(first_row + lane % 16, step * 16 + lane / 16 * 8)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

// A warp reads the 16 rows of `tile` from `first_row` on.
template <int kRows, int kColumns>
KEEL_DEVICE Fragment<kColumns> load_fragment(const SharedTile<kRows, kColumns>& tile,
                                             int first_row) {
  const int lane = lane_index_here();
  Fragment<kColumns> fragment;
#pragma unroll
  for (int step = 0; step < fragment.kSteps; ++step) {
    const uint4 square =
        load_fragments(tile.address(first_row + lane % 16, step * 16 + lane / 16 * 8));
    u32* pairs = fragment.pairs + 4 * step;
    pairs[0] = square.x;
    pairs[1] = square.y;
    pairs[2] = square.z;
    pairs[3] = square.w;
  }
  return fragment;
}

// A warp writes 16 x 16 elements, in a Fragment's order, with rows and columns swapped.
template <int kRows, int kColumns>
KEEL_DEVICE void store_transposed(SharedTile<kRows, kColumns>& tile, int first_row,
                                  int first_column, const u32* pairs) {
  const int lane = lane_index();
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
          tile.address(first_row + lane / 16 * 8 + lane % 8, first_column + lane / 8 % 2 * 8)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

}  // namespace keel::device
