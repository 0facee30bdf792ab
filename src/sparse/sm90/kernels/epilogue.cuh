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
  static constexpr int kBoxTokens = kTiling.box_tokens();
  static constexpr int kSlabs = kTiling.slabs;
  static constexpr int kThreads = kTiling.groups * kWarpgroupSize;
  static constexpr int kScalesPerThread = ceil_div(kTokens, kWarpgroupSize);

  using Box = SharedTile<kBoxTokens, kSlabRows>;
  using Sums = Accumulator<kTokens>;
  static constexpr int kQuads = Sums::kSize / 4;  // A quad is 2 features of 2 tokens.

 public:
  struct Shared {
    Box boxes[kTiling.boxes];
    float token_scales[kTokens];
  };

  using Partials = float4[kTiling.splits > 1 ? kQuads : 1][kThreads];

  // Starts the loads of the scales, which then have the whole tile's time to arrive.
  KEEL_DEVICE Epilogue(const LinearArguments& arguments, Shared& shared, Corner corner, u32 warp)
      : arguments_(arguments), shared_(shared), warp_(warp), corner_(corner) {
    corner_.feature += int(warp / kWarpsPerGroup) * kSlabs * kSlabRows;
#pragma unroll
    for (int i = 0; i < kScalesPerThread; ++i) {
      token_scales_[i] = element<float>(arguments.scaling.input_scale,
                                        min(corner.token + own_token(i), corner.end_token - 1));
    }
#pragma unroll
    for (int row = 0; row < 2 * kSlabs; ++row) {
      const int feature = corner.group_row + min(feature_of(row), arguments.features - 1);
      feature_scales_[row] = element<float>(arguments.scaling.weight_scale, feature);
      biases_[row] = bias_of(arguments.scaling, feature);
    }
  }

  // It also frees all the boxes.
  KEEL_DEVICE void share_scales() {
    await_stores();
    group_barrier().sync();
#pragma unroll
    for (int i = 0; i < kScalesPerThread; ++i) {
      if (own_token(i) < kTokens) shared_.token_scales[own_token(i)] = token_scales_[i];
    }
    group_barrier().sync();
  }

  // For any output. A warp writes runs of eight features.
  KEEL_DEVICE void store(const Sums (&sums)[kSlabs]) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) store_quad(slab, quad, quad_of(sums[slab], quad));
    }
  }

  // For 16-bit outputs whose rows TMA can address. The boxes are a ring: one is written while
  // those before it are sent.
  KEEL_DEVICE void store_by_tma(const Sums (&sums)[kSlabs]) const {
    constexpr int kBoxes = kTokens / kBoxTokens;
#pragma unroll
    for (int n = 0; n < kSlabs * kBoxes; ++n) {
      const int slab = n / kBoxes;
      const int first_token = n % kBoxes * kBoxTokens;
      Accumulator<kBoxTokens> results;
#pragma unroll
      for (int i = 0; i < results.kSize; ++i) {
        results[i] = result(sums[slab][first_token / 2 + i], 2 * slab + results.which_row(i),
                            first_token + results.first_column() + results.column_offset(i));
      }
      const auto fragment = narrow<Output>(results);
      auto& box = shared_.boxes[n % kTiling.boxes];
#pragma unroll
      for (int step = 0; step < fragment.kSteps; ++step) {
        store_transposed(box, step * 16, warp_ % kWarpsPerGroup * kWarpRows,
                         fragment.pairs + 4 * step);
      }
      fence_async_proxy();
      if (n + 1 >= kTiling.boxes && n + 1 < kSlabs * kBoxes) await_stores_but<kTiling.boxes - 2>();
      group_barrier().sync();
      send(box, corner_.token + first_token, corner_.feature + slab * kSlabRows);
    }
  }

  // Each block of the cluster finishes a share of the tokens. The order of the additions is fixed.
  KEEL_DEVICE void add_up_and_store(const Sums& sums, Partials& partials, int rank) const {
    static_assert(kSlabs == 1);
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
      if (quad < kQuads) store_quad(0, quad, totals[n]);
    }
  }

 private:
  KEEL_DEVICE static float4 quad_of(const Sums& sums, int quad) {
    return {sums[4 * quad], sums[4 * quad + 1], sums[4 * quad + 2], sums[4 * quad + 3]};
  }

  template <int kLater>
  KEEL_DEVICE static void await_stores_but() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kLater) : "memory");
  }

  KEEL_DEVICE static void commit_stores() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  // TMA would write past the end of a group, so the threads copy the box that holds it.
  KEEL_DEVICE void send(const Box& box, int token, int feature) const {
    if (token + kBoxTokens <= corner_.end_token ||
        (token < arguments_.tokens && corner_.end_token == arguments_.tokens)) {
      if (threadIdx.x % kWarpgroupSize == 0) {
        store_box(&box, arguments_.output_map, {0, token, feature});
      }
      return;
    }
    commit_stores();  // None, but the ring counts a group of them for each box.
    constexpr int kChunks = kSlabRows / kChunkColumns;
    const int thread = warp_ % kWarpsPerGroup * kWarpSize + lane_index_here();
    const int column = thread % kChunks * kChunkColumns;
    if (feature + column >= arguments_.features) return;
#pragma unroll 1
    for (int row = thread / kChunks; token + row < corner_.end_token;
         row += kWarpgroupSize / kChunks) {
      const i64 offset = i64{token + row} * arguments_.features + feature + column;
      *reinterpret_cast<uint4*>(static_cast<Output*>(arguments_.output) + offset) =
          *static_cast<const uint4*>(__cvta_shared_to_generic(box.address(row, column)));
    }
  }

  KEEL_DEVICE void store_quad(int slab, int quad, float4 sums) const {
    const float values[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = quad * 8 + Sums::first_column() + i % 2;
      const int row = 2 * slab + i / 2;
      const int feature = feature_of(row);
      if (corner_.token + token >= corner_.end_token || feature >= arguments_.features) continue;
      const float value = result(values[i], row, token);
      const i64 offset = i64{corner_.token + token} * arguments_.features + feature;
      static_cast<Output*>(arguments_.output)[offset] = round_to<Output>(value);
    }
  }

  KEEL_DEVICE float result(float sum, int row, int token) const {
    return fmaf(sum * feature_scales_[row], shared_.token_scales[token], biases_[row]);
  }

  // A thread has two rows in each slab.
  KEEL_DEVICE int feature_of(int row) const {
    return corner_.feature + warp_ % kWarpsPerGroup * kWarpRows + Sums::first_row() +
           row / 2 * kSlabRows + row % 2 * 8;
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
  Corner corner_;  // Of this warpgroup's part of the tile.
  float token_scales_[kScalesPerThread];
  float feature_scales_[2 * kSlabs];
  float biases_[2 * kSlabs];
};

}  // namespace keel::sparse::sm90
