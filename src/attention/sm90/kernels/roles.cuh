// The three roles in a block of either attention kernel, and the scout, which both share.
//
//   scout      One warp. Claims work items, runs range analysis on 32 tiles at a time, and queues a
//              ticket for each tile that is not empty. No list of tiles ever exists in memory.
//   loader     One thread. Takes tickets from the queue, and has TMA fetch their operands.
//   consumers  Two warpgroups. They do the arithmetic, on the registers that the others gave up.
#pragma once

#include "attention/cuda/kernels/schedule.cuh"
#include "attention/sm90/kernels/notes.cuh"

namespace keel::attention::sm90 {

inline constexpr int kConsumerWarps = 2 * kWarpsPerGroup;

KEEL_DEVICE NamedBarrier among_consumers(int id) { return {id, kConsumerWarps * kWarpSize}; }

// For each thread of a role. Together the warpgroups have what the block starts with.
struct Registers {
  int consumers = 232;
  int assistants = 0;
  int producers = 40;
};

// Deep enough to hide the analysis of the next item, yet items are not claimed much too early.
inline constexpr int kQueuedTickets = 4;

struct TicketQueue {
  Ticket tickets[kQueuedTickets];
  Pipeline<kQueuedTickets> pipeline;

  KEEL_DEVICE Ticket take(u32 use) {
    pipeline.wait(use);
    const Ticket ticket = tickets[pipeline.stage(use)];
    pipeline.release(use);
    return ticket;
  }
};

KEEL_DEVICE u32 claim_next(const Schedule& schedule) {
  if (schedule.claimed == nullptr) return gridDim.x;
  return gridDim.x + warp_uniform(lane_index() == 0 ? atomicAdd(schedule.claimed, 1) : 0);
}

template <class Program, Tiles kQueries, Tiles kKeys>
KEEL_DEVICE u32 classify(const ProgramArguments& program, const Position& tile) {
  if (Program::kPeriod > 1 && (tile.query >= program.queries || tile.key >= program.keys)) return 0;
  const Region region = region_of<Program>(program, tile, kQueries.reach(), kKeys.reach());
  const Coverage coverage = Program::cover(region);
  if (!coverage.any_kept || region.block_state.upper == kEmptyBlock) return 0;
  const bool ragged =
      tile.query + kQueries.reach() > program.queries || tile.key + kKeys.reach() > program.keys;
  return Ticket::kHasTile | (coverage.all_kept ? 0 : Ticket::kMasked) |
         (ragged ? Ticket::kRagged : 0) |
         (region.block_state.lower == kFullBlock ? Ticket::kInFullBlock : 0);
}

// `Sweep` lists the tiles of an item: it has kQueryTiles, kKeyTiles, origin, count(), tile(i) and
// turn(tile).
template <class Program, class Sweep, class Arguments>
KEEL_DEVICE void scout(const Arguments& arguments, TicketQueue& queue) {
  const Schedule& schedule = arguments.schedule;
  u32 use = 0;
  // A ticket is written at once but sent only when it is known whether it ends its item.
  const auto write = [&](int lane, const Ticket& ticket) {
    queue.pipeline.acquire(use);
    if (lane_index() == lane) queue.tickets[queue.pipeline.stage(use)] = ticket;
    __syncwarp();
  };
  const auto send = [&](u32 more_flags) {
    if (lane_index() == 0) {
      queue.tickets[queue.pipeline.stage(use)].flags |= more_flags;
      queue.pipeline.full(use).arrive();
    }
    ++use;
  };

  for (u32 item = blockIdx.x; item < schedule.slices * schedule.tiles;
       item = claim_next(schedule)) {
    const Sweep sweep(arguments, locate(schedule, item));
    bool any_written = false;
#pragma unroll 1
    for (int first = 0; first < sweep.count(); first += kWarpSize) {
      Ticket ticket{sweep.tile(first + lane_index()), 0};
      if (first + lane_index() < sweep.count()) {
        ticket.flags =
            classify<Program, Sweep::kQueryTiles, Sweep::kKeyTiles>(arguments.program, ticket.tile);
        if (ticket.flags != 0) ticket.turn = sweep.turn(ticket.tile);
      }
      for (u32 lanes = __ballot_sync(kAllLanes, ticket.flags != 0); lanes; lanes &= lanes - 1) {
        if (any_written) send(0);
        write(__ffs(lanes) - 1, ticket);
        any_written = true;
      }
    }
    if (!any_written) write(0, {sweep.origin, 0});
    send(Ticket::kEndsItem);
  }
  write(0, {});
  send(Ticket::kEndsWork);
}

// `Kernel` has Program, Sweep, Shared (with a TicketQueue `queue` and init()), kRegisters, load
// and Consumer, and maybe an Assistant for a fourth warpgroup.
template <class Kernel, class Arguments>
KEEL_DEVICE void run_roles(const Arguments& arguments) {
  static_assert(sizeof(typename Kernel::Shared) <= kSharedBytes);
  auto& shared = shared_storage<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.queue.pipeline.init(1);
    shared.init();
    fence_async_proxy();
  }
  __syncthreads();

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
    scout<typename Kernel::Program, typename Kernel::Sweep>(arguments, shared.queue);
  } else if (warp == kConsumerWarps + 1 && elect_one()) {
    Kernel::load(arguments, shared);
  }
}

}  // namespace keel::attention::sm90
