#include "attention/decode/decode.h"

#include "attention/audit.h"
#include "attention/cpu/decode.h"
#include "attention/decode/problem.h"
#include "base/backend.h"

#if KEEL_WITH_CUDA
#include "attention/cuda/decode.h"
#endif

namespace keel::attention {
namespace {

std::optional<std::string> why_not(const DecodeProblem& problem) {
  const Device device = problem.inputs.query.device;
  if (device.kind == Device::Kind::kCpu) return std::nullopt;
#if KEEL_WITH_CUDA
  return cuda::why_not_decode(problem, runtime::device_info(device.index));
#else
  reject_without_cuda("decode", device);
#endif
}

void run(const DecodeProblem& problem, const Outputs& outputs, const Context& context) {
  if (outputs.lse.numel() == 0) return;
#if KEEL_WITH_CUDA
  if (problem.inputs.query.device.kind != Device::Kind::kCpu) {
    cuda::decode(problem, outputs, context);
    return;
  }
#endif
  cpu::decode(problem, outputs, context);
}

}  // namespace

void decode(const DecodeInputs& inputs, const DecodeOutputs& outputs, const Context& context) {
  const DecodeProblem problem = validate(inputs, outputs);
  require_backend("decode", "GPU", why_not(problem));
  Outputs results;
  results.output = outputs.output;
  results.lse = outputs.lse;
  run_audited(problem, results, context, [&](const Problem& call, const Outputs& written) {
    run({call, problem.splits}, written, context);
  });
}

bool suits_decoding(const Problem& problem) {
  if (problem.is_packed()) return false;
#if KEEL_WITH_CUDA
  const bool on_gpu = problem.inputs.query.device.kind != Device::Kind::kCpu;
  if (on_gpu && !cuda::decodes_on_tensor_cores(problem)) return false;
#endif
  return problem.shape.queries <= kMostDecodedQueries && suits_decoding_kernels(problem) &&
         !why_not({problem});
}

void forward_by_decoding(const Problem& problem, const Outputs& outputs, const Context& context) {
  run({problem}, outputs, context);
}

}  // namespace keel::attention
