// The order in which a grid takes its work items.
#pragma once

#include "attention/cuda/arguments.h"
#include "attention/cuda/kernels/operations.cuh"

namespace keel::attention::cuda {

using namespace device;

struct Item {
  int slice;
  int rank;  // Within a round, items of rank 0 start first.
};

KEEL_DEVICE Item locate(const Schedule& schedule, u32 item) {
  const u32 round_items = schedule.slices_per_round * schedule.tiles;
  const int first_slice = item / round_items * schedule.slices_per_round;
  const u32 width = op::min(schedule.slices_per_round, schedule.slices - first_slice);
  const u32 in_round = item % round_items;
  return {first_slice + int(in_round % width), int(in_round / width)};
}

}  // namespace keel::attention::cuda
