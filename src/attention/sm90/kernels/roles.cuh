// The roles in a block of either attention kernel, and the scheduler, which both share.
//
//   scheduler  One warp. Claims work items, searches them, and queues a WorkTile for each tile.
//   producers  Up to three warps. They take the queued tiles, and fetch their operands.
//   consumers  One to three warpgroups. They do the arithmetic, on the registers that the others
//   gave up.
#pragma once

#include "attention/sm90/kernels/work_tile.cuh"

namespace keel::attention::sm90 {

KEEL_DEVICE NamedBarrier between_two_groups(int id) { return {id, 2 * kWarpsPerGroup * kWarpSize}; }

// Consumer warpgroups take turns to start products, so that the other work of each runs under the
// others' products. It uses the barriers from 1 to `kGroups`. With none, nobody waits.
template <int kGroups>
struct PingPong {
  int group;

  // Around all of a warpgroup's turns.
  KEEL_DEVICE void play(auto turns) const {
    if (group == kGroups - 1) pass();
    turns();
    if (group == 0) wait();
  }

  KEEL_DEVICE void wait() const {
    if (kGroups > 0) between_two_groups(1 + group).sync();
  }
  KEEL_DEVICE void pass() const {
    if (kGroups > 0) between_two_groups(group == kGroups - 1 ? 1 : 2 + group).arrive();
  }
};

// For each thread of a role. Together the warpgroups have what the block starts with.
struct Registers {
  int consumers = 232;
  int assistants = 0;
  int producers = 40;
};

// A long program may then spill in the scheduler, which has time to spare.
inline constexpr Registers kMostForConsumers{.consumers = 240, .producers = 24};

// Deep enough to hide the search of the next item, yet items are not claimed much too early.
inline constexpr int kQueuedTiles = 4;

template <class Work>
struct TileQueue {
  Work tiles[kQueuedTiles];
  Sequence sequence;  // Of the item being searched, which spares the scheduler registers.
  Pipeline<kQueuedTiles> pipeline;

  // Each producer warp takes every tile.
  KEEL_DEVICE Work take(u32 use) {
    pipeline.wait(use);
    const Work tile = tiles[pipeline.stage(use)];
    pipeline.release_as_warp(use);
    return tile;
  }
};

KEEL_DEVICE u32 claim_next(const Schedule& schedule, u32 item) {
  if (schedule.claimed == nullptr) return item + gridDim.x;
  return gridDim.x + warp_uniform(lane_index() == 0 ? atomicAdd(schedule.claimed, 1) : 0);
}

template <class Kernel, class Work>
KEEL_DEVICE void schedule_tiles(const CallArguments& call, TileQueue<Work>& queue) {
  u32 use = 0;
  // A tile is written at once but sent only when it is known whether it ends its item.
  const auto write = [&](const Tile& tile, u32 predecessor) {
    queue.pipeline.acquire(use);
    in_one_lane([&] {
      Work& work = queue.tiles[queue.pipeline.stage(use)];
      static_cast<Tile&>(work) = tile;
      work.predecessor = predecessor;
      work.set_sequence(queue.sequence);
    });
  };
  const auto send = [&](u32 more_flags) {
    in_one_lane([&] {
      queue.tiles[queue.pipeline.stage(use)].flags |= more_flags;
      queue.pipeline.full(use).arrive();
    });
    ++use;
  };

  const Schedule& schedule = call.schedule;
  for (u32 item = blockIdx.x; item < schedule.slices * schedule.tiles;
       item = claim_next(schedule, item)) {
    const typename Kernel::Sweep sweep(call, item);
    if (!sweep.exists) break;
    if (Kernel::Sweep::Program::kPacked) in_one_lane([&] { queue.sequence = sweep.sequence; });
    TileSearch search(call.program, sweep);
    bool any_written = false;
#pragma unroll 1
    for (;; any_written = true) {
      const Tile tile = search.next();
      if (!tile.is(Tile::kExists)) break;
      if (any_written) send(0);
      write(tile, Kernel::predecessor_of(call.program, sweep.sequence, tile.corner));
    }
    if (!any_written) write({sweep.origin, 0}, 0);
    send(Work::kEndsItem | sweep.split * Work::kSplitUnit);
  }
  write({}, 0);
  send(Work::kEndsWork);
}

// `Kernel` has Sweep, predecessor_of, Shared (with a TileQueue `queue` and init()), kRegisters,
// kProducers, produce, kConsumerWarps and Consumer, and maybe an Assistant for a fourth warpgroup.
template <class Kernel, class Arguments>
KEEL_DEVICE void run_roles(const Arguments& arguments) {
  static_assert(sizeof(typename Kernel::Shared) <= kSharedBytes);
  auto& shared = shared_storage<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.queue.pipeline.init(Kernel::kProducers);
    shared.init();
    fence_async_proxy();
  }
  __syncthreads();

  constexpr int kConsumerWarps = Kernel::kConsumerWarps;
  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    grow_registers<Kernel::kRegisters.consumers>();
    typename Kernel::Consumer(arguments, shared, warp).run();
    return;
  }
  if constexpr (Kernel::kRegisters.assistants > 0) {
    if (warp >= kConsumerWarps + kWarpsPerGroup) {
      shrink_registers<Kernel::kRegisters.assistants>();
      typename Kernel::Assistant(arguments, shared, warp).run();
      return;
    }
  }
  shrink_registers<Kernel::kRegisters.producers>();
  if (warp == kConsumerWarps) {
    schedule_tiles<Kernel>(arguments.call, shared.queue);
  } else if (const int producer = warp - kConsumerWarps - 1; producer < Kernel::kProducers) {
    Kernel::produce(arguments, shared, producer);
  }
}

}  // namespace keel::attention::sm90
