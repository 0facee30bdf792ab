// The order in which a grid takes its work items.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/arithmetic.cuh"

namespace keel::attention::cuda {

using namespace device;

struct Item {
  int slice;
  int rank;  // Within a round, items of rank 0 start first.
};

KEEL_DEVICE Item locate(const Schedule& schedule, u32 item) {
  const auto [slice, rank] =
      place_in_bands(item, schedule.slices, schedule.tiles, schedule.slices_per_round);
  return {slice, rank};
}

}  // namespace keel::attention::cuda
