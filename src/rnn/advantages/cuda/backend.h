// The scan on any CUDA GPU, in one launch.
#pragma once

#include <compare>

#include "jit/compile.h"
#include "keel/tensor.h"
#include "rnn/advantages/arguments.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::rnn::advantages::cuda {

struct Plan {
  BlockArguments arguments;
  unsigned blocks;
};

Plan plan_scan(const Scan& scan);

struct Variant {
  DType dtype;
  bool is_vtrace;

  auto operator<=>(const Variant&) const = default;
};

jit::Source scan_source(const Variant& variant, const runtime::DeviceInfo& device);

void run(const Scan& scan, DType dtype, const runtime::Stream& stream);

}  // namespace keel::rnn::advantages::cuda
