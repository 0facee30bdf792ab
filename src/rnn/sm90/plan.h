// How the two Hopper loops cut up a layer, and what they should take.
#pragma once

#include <optional>
#include <string>

#include "rnn/cuda/cost.h"
#include "rnn/sm90/rows_arguments.h"

namespace keel::rnn::sm90 {

using cuda::Pass;

struct Plan {
  Tiling tiling;
  int columns;  // Of a tile's product.
  double microseconds;
};

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device);

Plan plan_steps(const Problem& problem, Pass pass, const runtime::DeviceInfo& device);

RowsTiling rows_tiling(const Problem& problem, Pass pass);

// In microseconds. None where shared memory cannot hold 32 sequences' state.
std::optional<double> estimate_rows(const Problem& problem, Pass pass,
                                    const runtime::DeviceInfo& device);

}  // namespace keel::rnn::sm90
