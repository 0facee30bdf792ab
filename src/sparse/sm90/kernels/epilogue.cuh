// From a tile's sums to the output: both scales, the bias, rounding, and the transposition.
#pragma once

#include "device/tma.cuh"
#include "sparse/cuda/kernels/output.cuh"
#include "sparse/sm90/arguments.h"

namespace keel::sparse::sm90 {

using namespace device;

template <class Output, Tiling kTiling>
class Epilogue {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kThreads = kTiling.groups * kWarpgroupSize;
  static constexpr int kScalesPerThread = ceil_div(kTokens, kWarpgroupSize);

  using Sums = Accumulator<kTokens>;
  static constexpr int kQuads = Sums::kSize / 4;  // A quad is 2 features of 2 tokens.

 public:
  struct Shared {
    SharedTile<kStoreTokens, kSlabRows> boxes[2];
    float token_scales[kTokens];
  };

  using Partials = float4[kTiling.splits > 1 ? kQuads : 1][kThreads];

  // Starts the loads of the scales, which then have the whole tile's time to arrive.
  KEEL_DEVICE Epilogue(const LinearArguments& arguments, Shared& shared, Corner corner, u32 warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        corner_{corner.token, corner.feature + int(warp / kWarpsPerGroup) * kSlabRows} {
#pragma unroll
    for (int i = 0; i < kScalesPerThread; ++i) {
      token_scales_[i] = element<float>(arguments.scaling.input_scale,
                                        min(corner.token + own_token(i), arguments.tokens - 1));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int feature = min(feature_of(row), arguments.features - 1);
      feature_scales_[row] = element<float>(arguments.scaling.weight_scale, feature);
      biases_[row] = bias_of(arguments.scaling, feature);
    }
  }

  KEEL_DEVICE void share_scales() {
    group_barrier().sync();
#pragma unroll
    for (int i = 0; i < kScalesPerThread; ++i) {
      if (own_token(i) < kTokens) shared_.token_scales[own_token(i)] = token_scales_[i];
    }
    group_barrier().sync();
  }

  // For any output. A warp writes runs of eight features.
  KEEL_DEVICE void store(const Sums& sums) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) store_quad(quad, quad_of(sums, quad));
  }

  // For 16-bit outputs whose rows TMA can address. One box is written while the other is sent.
  KEEL_DEVICE void store_by_tma(const Sums& sums) const {
    constexpr int kBoxes = kTokens / kStoreTokens;
    static_assert(kTokens % (2 * kStoreTokens) == 0, "each tile starts on the first box");
    const bool sends = threadIdx.x % kWarpgroupSize == 0;
#pragma unroll
    for (int n = 0; n < kBoxes; ++n) {
      const int first_token = n * kStoreTokens;
      Accumulator<kStoreTokens> results;
#pragma unroll
      for (int i = 0; i < results.kSize; ++i) {
        results[i] = result(sums[first_token / 2 + i], results.which_row(i),
                            first_token + results.first_column() + results.column_offset(i));
      }
      const auto fragment = narrow<Output>(results);
      auto& box = shared_.boxes[n % 2];
#pragma unroll
      for (int step = 0; step < fragment.kSteps; ++step) {
        store_transposed(box, step * 16, warp_ % kWarpsPerGroup * kWarpRows,
                         fragment.pairs + 4 * step);
      }
      fence_async_proxy();
      await_stores();
      group_barrier().sync();
      if (sends) {
        store_box(&box, arguments_.output_map, {0, corner_.token + first_token, corner_.feature});
      }
    }
  }

  // Each block of the cluster finishes a share of the tokens. The order of the additions is fixed.
  KEEL_DEVICE void add_up_and_store(const Sums& sums, Partials& partials, int rank) const {
    NamedBarrier{1 + kTiling.groups, kThreads}.sync();  // The partials overwrite the stages.
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      partials[n][threadIdx.x] = quad_of(sums, n);
    }
    sync_cluster();

    constexpr int kShare = ceil_div(kQuads, kTiling.splits);
    float4 totals[kShare] = {};
#pragma unroll
    for (int n = 0; n < kShare; ++n) {
      const int quad = min(n * kTiling.splits + rank, kQuads - 1);
#pragma unroll
      for (int block = 0; block < kTiling.splits; ++block) {
        totals[n] = totals[n] + read_from(block, partials[quad][threadIdx.x]);
      }
    }
#pragma unroll
    for (int n = 0; n < kShare; ++n) {
      const int quad = n * kTiling.splits + rank;
      if (quad < kQuads) store_quad(quad, totals[n]);
    }
  }

 private:
  KEEL_DEVICE static float4 quad_of(const Sums& sums, int quad) {
    return {sums[4 * quad], sums[4 * quad + 1], sums[4 * quad + 2], sums[4 * quad + 3]};
  }

  KEEL_DEVICE void store_quad(int quad, float4 sums) const {
    const float values[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = quad * 8 + Sums::first_column() + i % 2;
      const int feature = feature_of(i / 2);
      if (corner_.token + token >= arguments_.tokens || feature >= arguments_.features) continue;
      const float value = result(values[i], i / 2, token);
      const i64 offset = i64{corner_.token + token} * arguments_.features + feature;
      static_cast<Output*>(arguments_.output)[offset] = round_to<Output>(value);
    }
  }

  KEEL_DEVICE float result(float sum, int row, int token) const {
    return fmaf(sum * feature_scales_[row], shared_.token_scales[token], biases_[row]);
  }

  KEEL_DEVICE int feature_of(int row) const {
    return corner_.feature + warp_ % kWarpsPerGroup * kWarpRows + Sums::first_row() + 8 * row;
  }

  KEEL_DEVICE static int own_token(int i) {
    return i * kWarpgroupSize + threadIdx.x % kWarpgroupSize;
  }

  KEEL_DEVICE NamedBarrier group_barrier() const {
    return {1 + int(warp_ / kWarpsPerGroup), kWarpgroupSize};
  }

  const LinearArguments& arguments_;
  Shared& shared_;
  const u32 warp_;
  const Corner corner_;  // Of this warpgroup's part of the tile.
  float token_scales_[kScalesPerThread];
  float feature_scales_[2];
  float biases_[2];
};

}  // namespace keel::sparse::sm90
