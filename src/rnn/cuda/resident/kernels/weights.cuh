// A thread block's weights, which stay in its registers as the tensor cores' left operand.
//
// Lane 4g + t holds lines 2g and 2g + 1 of each of its warp's tiles, and words 4t to 4t + 3 of each
// chunk. So it reads a chunk of a sequence's operand in one access, and its sums come in pairs.
#pragma once

#include "device/mma.cuh"
#include "device/warp.cuh"
#include "rnn/cuda/kernels/strip.cuh"
#include "rnn/cuda/resident/arguments.h"

namespace keel::rnn::cuda::resident {

template <class Element, Tiling kTiling>
class Weights {
 public:
  // `weights` is [gates, hidden, hidden]. The block owns the units from `first_unit` on.
  KEEL_DEVICE Weights(const void* weights, int first_unit) {
    constexpr int kSize = kTiling.hidden;
    const auto load_term = [&](int line, int term) {
      const int own = kTiling.is_forward ? line : term;
      const int other = kTiling.is_forward ? term : line;
      const int gate = own / kTiling.units;
      const int unit = first_unit + own % kTiling.units;
      u32 bits = 0;
      load_if<sizeof(Element)>(
          gate < kTiling.gates && unit < kSize && other < kSize, &bits,
          static_cast<const Element*>(weights) + ((gate * kSize + unit) * kSize + other));
      return bits;
    };
#pragma unroll
    for (int i = 0; i < kTiles * kChunks * 8; ++i) {
      const int tile = i / 8 / kChunks;
      const int chunk = i / 8 % kChunks;
      const int line = first_line(tile) + i / 4 % 2;
      const int word = first_word(chunk) + i % 4;
      u32& to = words_[tile][chunk][i / 4 % 2][i % 4];
      if constexpr (kSame<Element, float>) {
        to = round_to_tf32(__uint_as_float(load_term(line, word)));
      } else {
        to = load_term(line, 2 * word) | load_term(line, 2 * word + 1) << 16;
      }
    }
  }

  // Multiplies by `operands`, a row of words for each sequence. Calls `emit(split, row, line,
  // sums)` with this thread's share of the sums for two neighbouring lines.
  template <class Emit>
  KEEL_DEVICE void multiply(const u32* operands, Emit emit) const {
#pragma unroll
    for (int first_row = 0; first_row < kTiling.rows; first_row += kTileRows) {
      const u32* row = operands + (first_row + lane_index() / 4) * kTiling.operand_pitch();
      float sums[kTiles][kChains][4]{};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 terms = *reinterpret_cast<const uint4*>(row + first_word(chunk));
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const int tile = i % kTiles;
          const int half = i / kTiles;
          const auto& [even, odd] = words_[tile][chunk];
          add_product(sums[tile][half % kChains],
                      {even[2 * half], odd[2 * half], even[2 * half + 1], odd[2 * half + 1]},
                      half == 0 ? uint2{terms.x, terms.y} : uint2{terms.z, terms.w});
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const auto& chains = sums[i / 2];
        float2 pair{chains[0][i % 2], chains[0][2 + i % 2]};
        if constexpr (kChains == 2)
          pair = {pair.x + chains[1][i % 2], pair.y + chains[1][2 + i % 2]};
        if (const int line = first_line(i / 2); kIsFull || line < kTiling.lines()) {
          emit(split(), first_row + lane_index() % 4 * 2 + i % 2, line, pair);
        }
      }
    }
  }

 private:
  static constexpr int kTiles = kTiling.warp_tiles();
  static constexpr int kChunks = kTiling.warp_chunks();
  static constexpr int kWarpsPerSplit = kWarps / kTiling.splits;
  static constexpr bool kIsFull = kWarpsPerSplit * kTiles * kTileLines == kTiling.lines();
  // With few tiles, each instruction would wait for the one before.
  static constexpr int kChains = kTiles <= 2 ? 2 : 1;

  KEEL_DEVICE static int split() { return threadIdx.x / kWarpSize / kWarpsPerSplit; }

  KEEL_DEVICE static int first_line(int tile) {
    const int first_tile = threadIdx.x / kWarpSize % kWarpsPerSplit * kTiles;
    return (first_tile + tile) * kTileLines + lane_index() / 4 * 2;
  }

  KEEL_DEVICE static int first_word(int chunk) {
    return (split() * kChunks + chunk) * kChunkWords + lane_index() % 4 * 4;
  }

  KEEL_DEVICE static void add_product(float (&sums)[4], uint4 weights, uint2 terms) {
    if constexpr (kSame<Element, float>) {
      mma_tf32(sums, weights, terms);
    } else {
      mma<Element>(sums, weights, terms);
    }
  }

  u32 words_[kTiles][kChunks][2][4];
};

}  // namespace keel::rnn::cuda::resident
