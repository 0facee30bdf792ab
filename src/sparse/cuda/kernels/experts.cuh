// Sorts tokens by the experts that they chose, and mixes those experts' outputs.
#pragma once

#include "device/fault.cuh"
#include "device/grid.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/kernels/output.cuh"

namespace keel::sparse::cuda {

KEEL_DEVICE bool is_expert(const Choices& choices, i64 choice) {
  return choice >= 0 && choice < choices.experts;
}

// A counting sort with a block for each expert. Each warp reads a run of the choices twice: to
// count the rows that come before its own, and then to number those.
KEEL_DEVICE void route(const RouteArguments& arguments) {
  constexpr int kWarps = kRouteThreads / kWarpSize;
  __shared__ int of_lower_experts[kWarps];
  __shared__ int of_this_expert[kWarps];
  admit_next_kernel();
  await_previous_kernel();

  const Choices& choices = arguments.choices;
  const int expert = blockIdx.x;
  const int warp = warp_index();
  const int lane = lane_index();
  const int run = ceil_div(arguments.rows, kRouteThreads) * kWarpSize;
  const auto expert_at = [&](int i) {
    if (i >= arguments.rows) return choices.experts;
    const i64 choice = choices.data[i];
    return is_expert(choices, choice) ? int(choice) : 0;
  };

  int lower = 0;
  int own = 0;
#pragma unroll 8
  for (int i = 0; i < run; i += kWarpSize) {
    const int chosen = expert_at(warp * run + i + lane);
    lower += chosen < expert;
    own += chosen == expert;
  }
  of_lower_experts[warp] = __reduce_add_sync(kAllLanes, lower);
  of_this_expert[warp] = __reduce_add_sync(kAllLanes, own);
  __syncthreads();
  int row = __reduce_add_sync(kAllLanes,
                              of_lower_experts[lane] + (lane < warp ? of_this_expert[lane] : 0));

  for (int first = 0; first < run; first += 8 * kWarpSize) {
    bool is_own[8];  // Loaded together, since the stores keep later loads from starting early.
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = first + n * kWarpSize;
      is_own[n] = i < run && expert_at(warp * run + i + lane) == expert;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = warp * run + first + n * kWarpSize + lane;
      const u32 lanes = __ballot_sync(kAllLanes, is_own[n]);
      if (is_own[n]) {
        const int place = row + __popc(lanes & ((1U << lane) - 1));
        arguments.places[i] = place;
        arguments.sources[place] = i / choices.top_k;
        if (expert == 0 && choices.data[i] != 0) {
          report(arguments.faults, FaultKind::kExpert, choices.data[i], choices.experts);
        }
      }
      row += __popc(lanes);
    }
  }
  if (threadIdx.x == kRouteThreads - 1) arguments.offsets[expert] = row;
}

// A thread sums eight features of one token in float32, in the order of its choices.
template <class Element, class Weight>
KEEL_DEVICE void mix(const MixArguments& arguments) {
  struct alignas(16) Run {
    Element elements[8];
  };
  admit_next_kernel();
  await_previous_kernel();
  const Choices& choices = arguments.choices;
  const u32 runs = arguments.features / 8;
  const u32 blocks = ceil_div(runs, kMixThreads);
  const int token = blockIdx.x / blocks;
  const u32 run = blockIdx.x % blocks * kMixThreads + threadIdx.x;
  if (run >= runs) return;

  float sums[8] = {};
#pragma unroll 4
  for (int i = token * choices.top_k; i < (token + 1) * choices.top_k; ++i) {
    const float given = float(static_cast<const Weight*>(arguments.weights)[i]);
    const float weight = is_expert(choices, choices.data[i]) ? given : kNaN;
    const Run row = static_cast<const Run*>(arguments.rows)[i64{arguments.places[i]} * runs + run];
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += weight * float(row.elements[j]);
  }
  Run result;
#pragma unroll
  for (int j = 0; j < 8; ++j) result.elements[j] = round_to<Element>(sums[j]);
  static_cast<Run*>(arguments.output)[i64{token} * runs + run] = result;
}

}  // namespace keel::sparse::cuda
