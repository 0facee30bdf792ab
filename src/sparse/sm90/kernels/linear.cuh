// output^T = weight input^T. The weight must be the left operand, since only that can be sparse, so
// rows of the accumulators are features and their columns are tokens.
//
// One producer thread has TMA fill a ring of stages, each with 128 columns of the input, the kept
// values and their positions. Each consumer warp releases a stage after its products. Blocks are
// persistent, unless they form clusters that split the columns of one tile and add up their sums.
// In a grouped product, each tile has the tokens of one group, and reads that group's weight.
#pragma once

#include "device/memory.cuh"
#include "device/sparse_wgmma.cuh"
#include "sparse/sm90/kernels/epilogue.cuh"

namespace keel::sparse::sm90 {

// Any more would take bandwidth from the end of the previous kernel.
inline constexpr int kPrefetchedSteps = 4;

KEEL_DEVICE void prefetch_line(const Matrix& bytes, i64 row, i64 column) {
  prefetch(static_cast<u8*>(bytes.data) + row * bytes.row_stride + column);
}

// With `kAccurate`, each stage's sums are added in float32. The tensor cores keep about 14 bits,
// and summing two stages in them would about double their error.
template <class Weight, class Input, class Output, Tiling kTiling, bool kAccurate, bool kTmaStore>
struct Linear {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlabs = kTiling.slabs;
  // Stages in a run, of which each is started under the one before. When accurate, that takes a
  // third set of sums, which only a lone warpgroup needs and has room for. A run must end with
  // nothing in flight, or ptxas serialises the products.
  static constexpr int kRunSteps = !kAccurate ? 2 : kTiling.groups == 1 ? 4 : 1;
  // Whether the next run's first stage is awaited under the last products of this one.
  static constexpr bool kReadsAhead = kAccurate || kTiling.groups == 1;
  static constexpr int kConsumerWarps = kTiling.groups * kWarpsPerGroup;

  static_assert(kAccurate || kSlabs == 1, "ptxas would serialise the products");

  using Sums = Accumulator<kTokens>;
  using Writer = Epilogue<Output, kTiling>;

  struct Stage {
    SharedTile<kTokens, kPanelColumns> input;
    KeptValues values[kTiling.groups * kSlabs];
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

  KEEL_DEVICE static int rank() { return blockIdx.x % kTiling.splits; }

  // This block's part of a cluster's tile.
  struct Work {
    Corner corner;
    int first_step;
    int end_step;
  };

  using Tiles = cuda::Tiles<LinearArguments>;

  KEEL_DEVICE static Work work_in(const LinearArguments& arguments, const Tiles& tiles, u32 tile) {
    Corner corner = tiles.corner(tile, kTokens, kTiling.features());
    corner.feature += arguments.first_feature;
    const int split = rank();
    return {corner, arguments.steps * split / kTiling.splits,
            arguments.steps * (split + 1) / kTiling.splits};
  }

  KEEL_DEVICE static u32 first_tile() { return blockIdx.x / kTiling.splits; }

  // Calls `visit(corner, first_step, end_step)` for each tile of this block.
  template <class Visit>
  KEEL_DEVICE static void for_each_tile(const LinearArguments& arguments, Visit visit) {
    const Tiles tiles(arguments);
    for (u32 tile = first_tile(); tile < tiles.count(); tile += gridDim.x / kTiling.splits) {
      const Work work = work_in(arguments, tiles, tile);
      visit(work.corner, work.first_step, work.end_step);
    }
  }

  // Keeps memory busy while the previous kernel drains. Filling L2 is safe even if that kernel is
  // still writing these weights.
  KEEL_DEVICE static void prefetch_weights(const LinearArguments& arguments) {
    const auto [corner, first_step, end_step] = work_in(arguments, Tiles(arguments), first_tile());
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
      // TMA is slow to fill rows past the input's end, and their sums are never used.
      const bool is_last = arguments.tokens - corner.token <= arguments.last_tokens;
      const TensorMap& input = is_last ? arguments.last_input : arguments.input;
      const int missing = is_last ? kTokens - arguments.last_tokens : 0;
      for (int step = first_step; step < end_step; ++step, ++use) {
        Barrier& full = shared.pipeline.acquire(use);
        Stage& stage = shared.stages[shared.pipeline.stage(use)];
        full.arrive_expecting(sizeof(Stage) - missing * kStepColumns);
        load_box(stage.values, arguments.values,
                 {0, corner.weight_row(), step * (kStepColumns / 2)}, full);
        load_box(&stage.meta, arguments.meta, {step, corner.weight_row() / 8, 0}, full);
        load_box(&stage.input, input, {0, corner.token, step * kStepColumns}, full);
      }
    });
  }

  // A stage that has arrived, and this thread's share of its positions.
  struct Arrival {
    u32 stage;
    KeptPositions positions[kSlabs];
  };

  KEEL_DEVICE static Arrival await_stage(Shared& shared, u32 use, u32 warp) {
    shared.pipeline.wait(use);
    const u32 first_row =
        warp / kWarpsPerGroup * kSlabs * kSlabRows + warp % kWarpsPerGroup * kWarpRows;
    Arrival arrival{.stage = shared.pipeline.stage(use)};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      arrival.positions[slab] =
          KeptPositions::read(shared.stages[arrival.stage].meta, first_row + slab * kSlabRows);
    }
    return arrival;
  }

  KEEL_DEVICE static void start_slab(Sums& sums, const Arrival& arrival, const Shared& shared,
                                     u32 warp, int slab) {
    const Stage& stage = shared.stages[arrival.stage];
    start_sparse_product<Weight, Input, !kAccurate>(
        sums, stage.values[warp / kWarpsPerGroup * kSlabs + slab], arrival.positions[slab],
        stage.input);
  }

  KEEL_DEVICE static void add(Sums& sums, Sums& recent) {
    detail::pin(recent);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) sums[i] += recent[i];
    detail::pin(sums);  // Or the next products would get registers of their own.
  }

  // Adds the products of a run of stages. With `kReadsAhead`, it is given the first one's arrival,
  // and returns that of the stage after the last.
  template <int kSteps>
  KEEL_DEVICE static Arrival multiply(Sums (&sums)[kSlabs], Arrival first, Shared& shared, u32 use,
                                      bool has_next, u32 warp) {
    static_assert(kSteps == 1 || kSlabs == 1);
    Arrival next{};
    if constexpr (!kReadsAhead) first = await_stage(shared, use, warp);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const bool is_last = slab == kSlabs - 1;
      Sums recent[2];
      const auto target = [&](int step) -> Sums& {
        return kAccurate ? recent[step % 2] : sums[slab];
      };
      start_slab(target(0), first, shared, warp, slab);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step + 1 < kSteps) {
          start_slab(target(step + 1), await_stage(shared, use + step + 1, warp), shared, warp,
                     slab);
          finish<1>();
        } else {
          if (kReadsAhead && is_last && has_next) next = await_stage(shared, use + kSteps, warp);
          finish<0>(target(step));
        }
        if (is_last) shared.pipeline.release_as_warp(use + step);
        if constexpr (kAccurate) add(sums[slab], target(step));
      }
    }
    return next;
  }

  KEEL_DEVICE static void consume(const LinearArguments& arguments, Shared& shared, u32 warp) {
    u32 use = 0;
    for_each_tile(arguments, [&](Corner corner, int first_step, int end_step) {
      Writer writer(arguments, shared.epilogue[warp / kWarpsPerGroup], corner, warp);
      Sums sums[kSlabs] = {};
      int steps = end_step - first_step;
      Arrival arrival = kReadsAhead && steps > 0 ? await_stage(shared, use, warp) : Arrival{};
      if constexpr (kRunSteps > 1) {
#pragma unroll 1
        for (; steps >= kRunSteps; steps -= kRunSteps, use += kRunSteps) {
          arrival = multiply<kRunSteps>(sums, arrival, shared, use, steps > kRunSteps, warp);
        }
      }
#pragma unroll 1
      for (; steps > 0; --steps)
        arrival = multiply<1>(sums, arrival, shared, use++, steps > 1, warp);

      writer.share_scales();
      if constexpr (kTiling.splits > 1) {
        writer.add_up_and_store(sums[0], shared.partials, rank());
      } else if constexpr (kTmaStore) {
        writer.store_by_tma(sums);
      } else {
        writer.store(sums);
      }
    });
    await_stores();
    // A block must outlast the accesses of its neighbours to its shared memory.
    if constexpr (kTiling.splits > 1) meet_cluster();
  }

  KEEL_DEVICE static void run(const LinearArguments& arguments) {
    auto& shared = shared_storage<Shared>();
    admit_next_kernel();
    if (threadIdx.x == 0) {
      shared.pipeline.init(kConsumerWarps);
      publish_barriers();
    }
    __syncthreads();
    if (arguments.list.tiles == nullptr) prefetch_weights(arguments);
    await_previous_kernel();
    // The grid is for the most tiles that groups can have. Such a cluster leaves as a whole.
    if (kTiling.splits > 1 && first_tile() >= Tiles(arguments).count()) return;

    const int warp = warp_index();
    if (warp < kConsumerWarps) {
      if constexpr (kTiling.moves_registers()) grow_registers<kTiling.groups == 3 ? 160 : 232>();
      consume(arguments, shared, warp);
    } else {
      if constexpr (kTiling.moves_registers()) shrink_registers<kTiling.groups == 3 ? 32 : 40>();
      if (warp == kConsumerWarps && elect_one()) produce(arguments, shared);
      // Takes part in the consumers' cluster barriers.
      if constexpr (kTiling.splits > 1) {
        sync_cluster();
        meet_cluster();
      }
    }
  }
};

}  // namespace keel::sparse::sm90
