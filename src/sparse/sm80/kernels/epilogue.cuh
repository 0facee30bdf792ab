// From a tile's sums to the output. The sums go through shared memory, which transposes them and
// brings the splits together. A thread then finishes four neighbouring features of a few tokens.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/kernels/output.cuh"
#include "sparse/sm80/arguments.h"

namespace keel::sparse::sm80 {

// A warp's part of its block's work.
template <Tiling kTiling>
struct Share {
  static constexpr int kRows = kTiling.warp_features / 16;
  static constexpr int kColumns = kTiling.warp_tokens / 8;

  using Sums = float[kRows][kColumns][4];

  u32 first_feature;
  u32 first_token;
  u32 split;

  KEEL_DEVICE static Share of_this_warp() {
    const u32 warp = threadIdx.x / kWarpSize;
    const u32 column = warp / kTiling.feature_warps;
    return {warp % kTiling.feature_warps * kTiling.warp_features,
            column % kTiling.token_warps * kTiling.warp_tokens,
            column / kTiling.token_warps % kTiling.splits};
  }
};

template <Tiling kTiling>
class Epilogue {
  static constexpr int kQuads = kTiling.features() / 4;
  static_assert(kTiling.threads() % kQuads == 0 && kTiling.tokens() <= kTiling.threads());

  using Own = Share<kTiling>;

 public:
  // One warp's tokens at a time. The padding spreads a warp's writes over all the banks.
  using Partials = float4[kTiling.splits][kTiling.warp_tokens][kQuads + 1];
  using TokenScales = float[kTiling.tokens()];

  // The copies must have been awaited by the time of `store`.
  KEEL_DEVICE static void start_token_scales(const LinearArguments& arguments, Corner corner,
                                             TokenScales& scales) {
    if (threadIdx.x >= kTiling.tokens()) return;
    const Vector& vector = arguments.scaling.input_scale;
    const int token = min(corner.token + int(threadIdx.x), corner.end_token - 1);
    start_copy<4>(true, shared_address(&scales[threadIdx.x]),
                  static_cast<const float*>(vector.data) + token * vector.stride);
  }

  // Starts the loads of the features' scales, which then have the whole tile's time to arrive.
  KEEL_DEVICE Epilogue(const LinearArguments& arguments, Corner corner)
      : arguments_(arguments), corner_(corner) {
    corner_.feature += own_quad() * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = corner.group_row + min(corner_.feature + i, arguments.features - 1);
      scales_[i] = element<float>(arguments.scaling.weight_scale, row);
      biases_[i] = bias_of(arguments.scaling, row);
    }
  }

  // The sums count in units of `unit`, a power of two.
  KEEL_DEVICE void store(const typename Own::Sums& sums, float unit, const Own& share,
                         Partials& partials, const TokenScales& token_scales) const {
    const int tokens = min(kTiling.tokens(), corner_.end_token - corner_.token);
#pragma unroll 1
    for (int first = 0; first < tokens; first += kTiling.warp_tokens) {
      __syncthreads();
      if (int(share.first_token) == first) write_partials(sums, share, partials);
      __syncthreads();
      const int count = min(kTiling.warp_tokens, tokens - first);
#pragma unroll 2
      for (int i = threadIdx.x / kQuads; i < count; i += kTiling.threads() / kQuads) {
        finish(total_of(partials, i), unit, corner_.token + first + i, token_scales[first + i]);
      }
    }
  }

 private:
  KEEL_DEVICE static int own_quad() { return threadIdx.x % kQuads; }

  KEEL_DEVICE static void write_partials(const typename Own::Sums& sums, const Own& share,
                                         Partials& partials) {
    const int lane = lane_index();
#pragma unroll
    for (int column = 0; column < Own::kColumns; ++column) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto* features =
            reinterpret_cast<float*>(partials[share.split][column * 8 + lane % 4 * 2 + i % 2]);
#pragma unroll
        for (int row = 0; row < Own::kRows; ++row) {
          features[share.first_feature + row * 16 + i / 2 * 8 + lane / 4] = sums[row][column][i];
        }
      }
    }
  }

  // The order of the additions is fixed.
  KEEL_DEVICE static float4 total_of(const Partials& partials, int token) {
    float4 total = partials[0][token][own_quad()];
#pragma unroll
    for (int split = 1; split < kTiling.splits; ++split) {
      total = total + partials[split][token][own_quad()];
    }
    return total;
  }

  KEEL_DEVICE void finish(float4 total, float unit, int token, float token_scale) const {
    float results[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      results[i] = fmaf(results[i] * unit * scales_[i], token_scale, biases_[i]);
    }
    const i64 offset = i64{token} * arguments_.features + corner_.feature;
    if (arguments_.output_format == Format::kFloat32) {
      write<float>(offset, float4{results[0], results[1], results[2], results[3]});
    } else if (arguments_.output_format == Format::kFloat16) {
      write<u16>(offset, rounded<Float16>(results));
    } else {
      write<u16>(offset, rounded<BFloat16>(results));
    }
  }

  template <class Output>
  KEEL_DEVICE static uint2 rounded(const float (&results)[4]) {
    return {Output::pack(results[0], results[1]), Output::pack(results[2], results[3])};
  }

  template <class Element, class Quad>
  KEEL_DEVICE void write(i64 offset, Quad quad) const {
    Element* to = static_cast<Element*>(arguments_.output) + offset;
    const int count = arguments_.features - corner_.feature;
    if (arguments_.aligned_output) {
      if (count > 0) *reinterpret_cast<Quad*>(to) = quad;
      return;
    }
    struct Parts {
      Element elements[4];
    };
    const auto parts = __builtin_bit_cast(Parts, quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) to[i] = parts.elements[i];
    }
  }

  const LinearArguments& arguments_;
  Corner corner_;  // The tile's first token, and this thread's first feature.
  float scales_[4];
  float biases_[4];
};

}  // namespace keel::sparse::sm80
