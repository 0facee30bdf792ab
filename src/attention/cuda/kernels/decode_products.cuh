// The two products of a warp that decodes a tile, for a cache of 16 bits or of 8.
#pragma once

#include "attention/cuda/decode_arguments.h"
#include "attention/cuda/kernels/dequantize.cuh"
#include "device/byte_tile.cuh"
#include "device/memory.cuh"
#include "device/mma.cuh"
#include "device/tile.cuh"

namespace keel::attention::cuda {

inline constexpr int kLineChunks = 8;  // 128 bytes: a cache line, and all the banks.

template <int kBytes>
struct StagedTile : ByteTile<kDecodeTile, kBytes> {
  static constexpr int kSquares = kBytes / 32;

  KEEL_DEVICE const uint4& in_line(int row, int line, int chunk) const {
    return this->at(0, row, chunk, line * kLineChunks);
  }

  // What this lane names to load a square of 16-bit words: its left half, top then bottom, and its
  // right half.
  KEEL_DEVICE const uint4& square(int number) const {
    return in_line(lane_index() % kDecodeTile, 2 * number / kLineChunks,
                   2 * number % kLineChunks + lane_index() / kDecodeTile);
  }
};

// Two fragments of mma.cuh, for eight keys each.
using DecodeScores = float[2][4];

template <class Operands, bool kIsQuantized = Operands::kIsQuantized>
struct DecodeProducts {
  using Factor = typename Operands::Element;

  KEEL_DEVICE static void score(DecodeScores& scores, const auto& queries, const auto& keys) {
#pragma unroll
    for (int i = 0; i < keys.kSquares; ++i) {
      const uint4 left = load_fragments(queries.square(i));
      const uint4 right = load_fragments(keys.square(i));
      mma<Factor>(scores[0], left, {right.x, right.z});
      mma<Factor>(scores[1], left, {right.y, right.w});
    }
  }

  KEEL_DEVICE static void accumulate(auto& sums, uint4 weights, const auto& values) {
#pragma unroll
    for (int i = 0; i < values.kSquares; ++i) {
      const uint4 right = load_transposed_fragments(values.square(i));
      mma<Factor>(sums[2 * i], weights, {right.x, right.y});
      mma<Factor>(sums[2 * i + 1], weights, {right.z, right.w});
    }
  }

  // The value's column that a column of a fragment of the sums stands for.
  KEEL_DEVICE static int value_column(int fragment, int column) { return 8 * fragment + column; }
};

// Codes become float16 with one instruction for two, so the products run in that, whatever the
// queries are. ldmatrix moves codes in pairs, which permutes the columns of both products.
template <class Operands>
struct DecodeProducts<Operands, true> {
  using Factor = Float16;
  using Format = typename Operands::CacheElement;

  // Where a query's column must lie to meet that of a key.
  KEEL_DEVICE static int query_place(int column) {
    return column / 16 * 16 + column % 4 / 2 * 8 + column % 16 / 4 * 2 + column % 2;
  }

  KEEL_DEVICE static void score(DecodeScores& scores, const auto& queries, const auto& keys) {
#pragma unroll
    for (int i = 0; i < keys.kSquares; ++i) {
      const uint4 codes = load_fragments(keys.square(i));
      const u32 quarters[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 left = load_fragments(queries.square(2 * i + half));
#pragma unroll
        for (int eight = 0; eight < 2; ++eight) {
          const auto [low, high] = to_halves<Format>(quarters[2 * half + eight]);
          mma<Factor>(scores[eight], left, {low, high});
        }
      }
    }
  }

  KEEL_DEVICE static void accumulate(auto& sums, uint4 weights, const auto& values) {
    // A lane gets two columns of two keys, and needs the keys of each column side by side.
    const auto by_column = [](u32 codes) {
      return to_halves<Format>(__byte_perm(codes, 0, 0x3120));
    };
#pragma unroll
    for (int i = 0; i < values.kSquares; ++i) {
      const uint4 codes = load_transposed_fragments(values.square(i));
      const u32 quarters[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const WidePairs top = by_column(quarters[2 * half]);
        const WidePairs bottom = by_column(quarters[2 * half + 1]);
        mma<Factor>(sums[4 * i + 2 * half], weights, {top.low, bottom.low});
        mma<Factor>(sums[4 * i + 2 * half + 1], weights, {top.high, bottom.high});
      }
    }
  }

  KEEL_DEVICE static int value_column(int fragment, int column) {
    return fragment / 2 * 16 + 2 * column + fragment % 2;
  }
};

}  // namespace keel::attention::cuda
