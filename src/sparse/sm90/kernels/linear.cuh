// output^T = weight input^T. The weight must be the left operand, since only that can be sparse, so
// rows of the accumulators are features and their columns are tokens.
//
// One producer thread has TMA fill a ring of stages, each with 128 columns of the input, the kept
// values and their positions. Each consumer warp releases a stage after its products. Blocks are
// persistent, and a cluster is used in one of two ways:
//   multicast   its blocks take neighbouring features, and each loads a part of the input for all
//   splits      its blocks take parts of the columns of one tile, and add up their sums at the end
#pragma once

#include "device/memory.cuh"
#include "device/sparse_wgmma.cuh"
#include "sparse/sm90/kernels/epilogue.cuh"

namespace keel::sparse::sm90 {

// Any more would take bandwidth from the end of the previous kernel.
inline constexpr int kPrefetchedSteps = 8;

KEEL_DEVICE void prefetch_line(const Matrix& bytes, i64 row, i64 column) {
  prefetch(static_cast<u8*>(bytes.data) + row * bytes.row_stride + column);
}

// With `kAccurate`, each stage's sums are added in float32. The tensor cores keep about 14 bits.
template <class Weight, class Input, class Output, Tiling kTiling, bool kAccurate, bool kTmaStore>
struct Linear {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kConsumerWarps = kTiling.groups * kWarpsPerGroup;

  using Sums = Accumulator<kTokens>;
  using Writer = Epilogue<Output, kTiling>;

  struct Stage {
    SharedTile<kTokens, kPanelColumns> input;
    KeptValues values[kTiling.groups];
    SharedTile<kTiling.features() / 8, kPanelColumns> meta;
  };

  struct Shared {
    union {
      Stage stages[kTiling.stages];
      typename Writer::Partials partials;  // A block that splits has only one tile.
    };
    typename Writer::Shared epilogue[kTiling.groups];
    Pipeline<kTiling.stages> pipeline;
  };
  static_assert(sizeof(Stage) == kTiling.stage_bytes() && sizeof(Shared) <= kTiling.shared_bytes());

  KEEL_DEVICE static int rank() { return blockIdx.x % kTiling.cluster(); }

  // This block's part of a cluster's tile.
  struct Work {
    Corner corner;
    int first_step;
    int end_step;
  };

  KEEL_DEVICE static Work work_in(const LinearArguments& arguments, u32 tile) {
    const Corner place = place_of(tile, arguments.token_tiles, arguments.feature_tiles);
    const int feature_tile = place.feature * kTiling.multicast + rank() / kTiling.splits;
    const int split = rank() % kTiling.splits;
    return {{place.token * kTokens, feature_tile * kTiling.features()},
            arguments.steps * split / kTiling.splits,
            arguments.steps * (split + 1) / kTiling.splits};
  }

  KEEL_DEVICE static u32 first_tile() { return blockIdx.x / kTiling.cluster(); }

  // Calls `visit(corner, first_step, end_step)` for each tile of this block.
  template <class Visit>
  KEEL_DEVICE static void for_each_tile(const LinearArguments& arguments, Visit visit) {
    const u32 tiles = arguments.token_tiles * arguments.feature_tiles;
    for (u32 tile = first_tile(); tile < tiles; tile += gridDim.x / kTiling.cluster()) {
      const Work work = work_in(arguments, tile);
      visit(work.corner, work.first_step, work.end_step);
    }
  }

  // Keeps memory busy while the previous kernel drains. Filling L2 is safe even if that kernel is
  // still writing these weights.
  KEEL_DEVICE static void prefetch_weights(const LinearArguments& arguments) {
    const auto [corner, first_step, end_step] = work_in(arguments, first_tile());
    const int steps = min(kPrefetchedSteps, end_step - first_step);
    // A line of 128 bytes holds two steps of one row's values, or one step of eight rows'
    // positions.
    constexpr int kLines = kPrefetchedSteps / 2;
    for (int i = threadIdx.x; i < kTiling.features() * kLines; i += kTiling.threads()) {
      const int row = corner.feature + i / kLines;
      const int step = i % kLines * 2;
      if (row < arguments.features && step < steps) {
        prefetch_line(arguments.value_lines, row, (first_step + step) * (kStepColumns / 2));
      }
    }
    for (int i = threadIdx.x; i < kTiling.features() / 8 * steps; i += kTiling.threads()) {
      const int row = corner.feature + i % (kTiling.features() / 8) * 8;
      const int step = first_step + i / (kTiling.features() / 8);
      if (row < arguments.features) prefetch_line(arguments.meta_lines, step, i64{row} * 16);
    }
  }

  KEEL_DEVICE static void produce(const LinearArguments& arguments, Shared& shared) {
    u32 use = 0;
    for_each_tile(arguments, [&](Corner corner, int first_step, int end_step) {
      for (int step = first_step; step < end_step; ++step, ++use) {
        Barrier& full = shared.pipeline.acquire(use);
        Stage& stage = shared.stages[shared.pipeline.stage(use)];
        full.arrive_expecting(sizeof(Stage));
        load_box(stage.values, arguments.values, {0, corner.feature, step * (kStepColumns / 2)},
                 full);
        load_box(&stage.meta, arguments.meta, {step, corner.feature / 8, 0}, full);
        if constexpr (kTiling.multicast > 1) {
          const int first = rank() * (kTokens / kTiling.multicast);
          multicast_box<kTiling.multicast>(stage.input.panels[0][first], arguments.input,
                                           {0, corner.token + first, step * kStepColumns}, full);
        } else {
          load_box(&stage.input, arguments.input, {0, corner.token, step * kStepColumns}, full);
        }
      }
    });
  }

  // Starts the products of a stage. `positions` must stay untouched until they finish.
  template <bool kAdd>
  KEEL_DEVICE static void start_stage(Sums& sums, KeptPositions& positions, Shared& shared, u32 use,
                                      u32 warp) {
    shared.pipeline.wait(use);
    const Stage& stage = shared.stages[shared.pipeline.stage(use)];
    positions = KeptPositions::read(stage.meta, warp * kWarpRows);
    start_sparse_product<Weight, Input, kAdd>(sums, stage.values[warp / kWarpsPerGroup], positions,
                                              stage.input);
  }

  KEEL_DEVICE static void release(Shared& shared, u32 use) {
    if constexpr (kTiling.multicast > 1) {
      shared.pipeline.template release_in_cluster<kTiling.multicast>(use);
    } else {
      shared.pipeline.release_as_warp(use);
    }
  }

  KEEL_DEVICE static void multiply(Sums& sums, Shared& shared, u32& use, int steps, u32 warp) {
    KeptPositions positions[2];
    if constexpr (!kAccurate) {
      // In pairs, so that the second stage is started under the first.
#pragma unroll 1
      for (; steps >= 2; steps -= 2, use += 2) {
        start_stage<true>(sums, positions[0], shared, use, warp);
        start_stage<true>(sums, positions[1], shared, use + 1, warp);
        finish<1>();
        release(shared, use);
        finish<0>(sums);
        release(shared, use + 1);
      }
    }
#pragma unroll 1
    for (; steps > 0; --steps, ++use) {
      Sums recent;
      Sums& target = kAccurate ? recent : sums;
      start_stage<!kAccurate>(target, positions[0], shared, use, warp);
      finish<0>(target);
      release(shared, use);
      if constexpr (kAccurate) {
#pragma unroll
        for (int i = 0; i < Sums::kSize; ++i) sums[i] += recent[i];
      }
    }
  }

  KEEL_DEVICE static void consume(const LinearArguments& arguments, Shared& shared, u32 warp) {
    u32 use = 0;
    for_each_tile(arguments, [&](Corner corner, int first_step, int end_step) {
      Writer writer(arguments, shared.epilogue[warp / kWarpsPerGroup], corner, warp);
      Sums sums{};
      multiply(sums, shared, use, end_step - first_step, warp);

      writer.share_scales();
      if constexpr (kTiling.splits > 1) {
        writer.add_up_and_store(sums, shared.partials, rank());
      } else if constexpr (kTmaStore) {
        writer.store_by_tma(sums);
      } else {
        writer.store(sums);
      }
    });
    await_stores();
    // A block must outlast the accesses of its neighbours to its shared memory.
    if constexpr (kTiling.cluster() > 1) meet_cluster();
  }

  KEEL_DEVICE static void run(const LinearArguments& arguments) {
    auto& shared = shared_storage<Shared>();
    admit_next_kernel();
    if (threadIdx.x == 0) {
      shared.pipeline.init(kConsumerWarps * kTiling.multicast);
      publish_barriers();
    }
    if constexpr (kTiling.multicast > 1) meet_cluster();
    __syncthreads();
    if (arguments.token_tiles == 1) prefetch_weights(arguments);
    await_previous_kernel();

    const int warp = warp_index();
    if (warp < kConsumerWarps) {
      if constexpr (kTiling.moves_registers()) grow_registers<kTiling.groups == 3 ? 160 : 224>();
      consume(arguments, shared, warp);
    } else {
      if constexpr (kTiling.moves_registers()) shrink_registers<kTiling.groups == 3 ? 32 : 56>();
      if (warp == kConsumerWarps && elect_one()) produce(arguments, shared);
      // Takes part in the consumers' cluster barriers.
      if constexpr (kTiling.splits > 1) sync_cluster();
      if constexpr (kTiling.cluster() > 1) meet_cluster();
    }
  }
};

}  // namespace keel::sparse::sm90
