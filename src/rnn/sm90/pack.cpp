#include "rnn/sm90/pack.h"

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "jit/spelling.h"

namespace keel::rnn::sm90 {
namespace {

int64_t lines_of(const Packing& packing, const Problem& problem, cuda::Pass pass) {
  return int64_t{packing.tiles} * packing.units *
         (pass == cuda::Pass::kForward ? problem.gates() : 1);
}

}  // namespace

jit::Source pack_source(const PackVariant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_rnn_sm90_pack", "rnn/sm90", "pack", "cuda::kThreads",
                            "PackArguments",
                            fmt::format("pack<{}, {}, {}>", jit::device_type(variant.dtype),
                                        variant.pass == cuda::Pass::kForward, variant.aligned),
                            device);
}

int64_t packed_bytes(const Packing& packing, const Problem& problem, cuda::Pass pass) {
  return lines_of(packing, problem, pass) * packing.panels * kLineBytes;
}

void pack_weights(const Packing& packing, const cuda::Call& call, cuda::Pass pass, char* panels) {
  const Problem& problem = call.problem;
  const int element_bytes = size_of(problem.dtype);
  const PackArguments arguments{call.layer.hidden_weight.data, panels, packing, problem.gates(),
                                static_cast<int>(problem.hidden)};
  const bool aligned = problem.hidden % kStripWidth == 0 &&
                       is_aligned_to(size_t{kStripWidth} * element_bytes, arguments.weights);
  const int64_t terms = int64_t{packing.panels} * kLineBytes / element_bytes;
  const int64_t blocks =
      ceil_div(lines_of(packing, problem, pass), kPackedSide) * ceil_div(terms, kPackedSide);
  jit::launch<pack_source>(PackVariant{pass, problem.dtype, aligned},
                           {static_cast<unsigned>(blocks), cuda::kThreads}, call.stream,
                           &arguments);
}

}  // namespace keel::rnn::sm90
