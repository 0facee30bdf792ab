// The scan on any CUDA GPU, in one launch.
#pragma once

#include <string>

#include "jit/compile.h"
#include "keel/tensor.h"
#include "rnn/advantages/arguments.h"
#include "runtime/launch.h"

namespace keel::rnn::advantages::cuda {

struct Plan {
  BlockArguments arguments;
  unsigned blocks;
};

Plan plan_scan(const Scan& scan);

jit::Source scan_source(DType dtype, bool is_vtrace, std::string architecture);

void run(const Scan& scan, DType dtype, const runtime::Stream& stream);

}  // namespace keel::rnn::advantages::cuda
