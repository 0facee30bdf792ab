// The rotation on any CUDA GPU, in one launch.
#pragma once

#include <compare>

#include "jit/compile.h"
#include "rotary/problem.h"
#include "runtime/call_stream.h"
#include "runtime/device_info.h"

namespace keel::rotary::cuda {

struct Variant {
  DType dtype;
  DType table_dtype;
  int run;  // How many adjacent features a thread moves at once: kWidestRun, or else 1.
  bool interleaved;

  auto operator<=>(const Variant&) const = default;
};

struct Plan {
  Variant variant;
  int tile_rows;
  unsigned blocks;
};

Plan plan_rotation(const Problem& problem);

jit::Source source(const Variant& variant, const runtime::DeviceInfo& device);

void run(const Problem& problem, const runtime::CallStream& stream);

}  // namespace keel::rotary::cuda
