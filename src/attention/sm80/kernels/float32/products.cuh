// The two matrix products of attention, for a warp's 16 rows, with the accuracy of float32.
//
// Each operand is the sum of a leading and a trailing TF32 number, and only the product of two
// trailing ones is left out. The tensor cores truncate as they add, so leading products leave them
// after at most 32 terms, and after 16 in a score, whose error the softmax magnifies.
//
// The order of a sum's terms is free, and so is that of a result's columns. Both are chosen so that
// a thread reads four neighbours at once, and so that an Accumulator is a left operand as it is.
#pragma once

#include "attention/sm80/kernels/float32/rows.cuh"
#include "device/mma.cuh"
#include "device/tile.cuh"

namespace keel::attention::sm80::float32 {

inline constexpr int kWidthStep = 32;

template <class Words>
struct Split {
  Words leading;
  Words trailing;
};

KEEL_DEVICE Split<uint2> split(float x, float y) {
  const uint2 leading{round_to_tf32(x), round_to_tf32(y)};
  return {leading,
          {__float_as_uint(__fsub_rn(x, __uint_as_float(leading.x))),
           __float_as_uint(__fsub_rn(y, __uint_as_float(leading.y)))}};
}

KEEL_DEVICE Split<uint4> split(float x, float y, float z, float w) {
  const Split<uint2> a = split(x, y);
  const Split<uint2> b = split(z, w);
  return {{a.leading.x, a.leading.y, b.leading.x, b.leading.y},
          {a.trailing.x, a.trailing.y, b.trailing.x, b.trailing.y}};
}

// A 16 x 8 block of a product.
struct BlockSums {
  float leading[4];
  float corrections[4];

  // Adds 8 terms. With the operands exchanged, `kTransposed` makes the very same additions.
  template <bool kTransposed = false>
  KEEL_DEVICE void add(const Split<uint4>& a, const Split<uint2>& b) {
    if (kTransposed) mma_tf32(corrections, a.leading, b.trailing);
    mma_tf32(corrections, a.trailing, b.leading);
    mma_tf32(leading, a.leading, b.leading);
    if (!kTransposed) mma_tf32(corrections, a.leading, b.trailing);
  }

  KEEL_DEVICE float correction(int i) const { return usable_correction(corrections[i]); }
};

// The dot product of each of 16 rows of `left` with each row of `right`. Rows are zero from
// `columns` on.
template <bool kTransposed, int kLeftRows, int kRows, int kWidth, Tiling kTiling>
KEEL_DEVICE Accumulator<kRows> dot_rows(const SharedRows<kLeftRows, kWidth, kTiling>& left,
                                        int first_row,
                                        const SharedRows<kRows, kWidth, kTiling>& right,
                                        int columns) {
  const int quad = lane_index() / 4;
  Accumulator<kRows> result{};
  BlockSums blocks[kRows / 8]{};
#pragma unroll 1
  for (int done = 0; done < columns; done += kWidthStep) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = done + lane_index() % 4 * 8 + half * 4;
      const float4 upper = left.four(first_row + quad, column);
      const float4 lower = left.four(first_row + quad + 8, column);
      const Split<uint4> first = split(upper.x, lower.x, upper.y, lower.y);
      const Split<uint4> second = split(upper.z, lower.z, upper.w, lower.w);
#pragma unroll
      for (int block = 0; block < kRows / 8; ++block) {
        const float4 terms = right.four(block * 8 + quad, column);
        blocks[block].template add<kTransposed>(first, split(terms.x, terms.y));
        blocks[block].template add<kTransposed>(second, split(terms.z, terms.w));
      }
#pragma unroll
      for (int i = 0; i < result.kSize; ++i) {
        result[i] += blocks[i / 4].leading[i % 4];
        blocks[i / 4].leading[i % 4] = 0;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < result.kSize; ++i) result[i] += blocks[i / 4].correction(i % 4);
  return result;
}

// For each of a warp's 16 rows, a weighted sum of rows in shared memory, of which it takes
// `kColumns` columns. A thread has the rows that it has in an Accumulator, and 8 neighbouring
// columns in every 32.
template <int kColumns>
class WeightedSums {
 public:
  KEEL_DEVICE explicit WeightedSums(int first_column = 0) : first_column_(first_column) {}

  // The rows are zero from `columns` on.
  template <int kRows, int kWidth, Tiling kTiling>
  KEEL_DEVICE void add(const Accumulator<kRows>& weights,
                       const SharedRows<kRows, kWidth, kTiling>& rows, int columns) {
#pragma unroll
    for (int done = 0; done < kColumns; done += kWidthStep) {
      // Without this branch, ptxas also starts every step at once and runs out of registers.
      if (done > 0 && first_column_ + done >= columns) break;
      const int column = first_column_ + done + lane_index() / 4 * 4;
      BlockSums blocks[4]{};
#pragma unroll
      for (int step = 0; step < kRows / 8; ++step) {
        const float* held = weights.values + 4 * step;
        const Split<uint4> left = split(held[0], held[2], held[1], held[3]);
        const float4 even = rows.four(8 * step + weights.first_column(), column);
        const float4 odd = rows.four(8 * step + weights.first_column() + 1, column);
        blocks[0].add(left, split(even.x, odd.x));
        blocks[1].add(left, split(even.y, odd.y));
        blocks[2].add(left, split(even.z, odd.z));
        blocks[3].add(left, split(even.w, odd.w));
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums_[done / 2 + i] += blocks[i / 4].leading[i % 4] + blocks[i / 4].correction(i % 4);
      }
    }
  }

  // Only its rows are those of an Accumulator.
  KEEL_DEVICE Accumulator<kColumns>& sums() { return sums_; }

  template <class Rows>
  KEEL_DEVICE void write(Rows& rows, int first_row) const {
#pragma unroll
    for (int done = 0; done < kColumns; done += kWidthStep) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* held = sums_.values + done / 2 + i;
        rows.four(first_row + sums_.first_row() + sums_.row_offset(i),
                  first_column_ + done + 4 * (sums_.first_column() + i % 2)) = {held[0], held[4],
                                                                                held[8], held[12]};
      }
    }
  }

 private:
  Accumulator<kColumns> sums_{};
  int first_column_;
};

}  // namespace keel::attention::sm80::float32
