// The public functions: validate, then hand the call to the back end of the tensors' device.
#include "keel/attention.h"

#include <optional>
#include <string>
#include <string_view>

#include "attention/cpu/backend.h"
#include "attention/decode/decode.h"
#include "attention/validate.h"
#include "base/backend.h"

#if KEEL_WITH_CUDA
#include "attention/cuda/classify_blocks.h"
#include "attention/cuda/limits.h"
#include "attention/sm80/backend.h"
#include "attention/sm90/backend.h"
#include "runtime/device_info.h"
#endif

namespace keel::attention {
namespace {

struct Backend {
  std::string (*name)();
  std::optional<std::string> (*why_not)(const Problem&);
  decltype(&cpu::forward) forward;
  decltype(&cpu::backward) backward;
  decltype(&cpu::classify_blocks) classify_blocks;
};

constexpr Backend kCpu{
    .name = [] { return "cpu/" + cpu::vector_level(); },
    .why_not = cpu::why_not,
    .forward = cpu::forward,
    .backward = cpu::backward,
    .classify_blocks = cpu::classify_blocks,
};

#if KEEL_WITH_CUDA
constexpr Backend kSm90{
    .name = [] { return std::string("sm90"); },
    .why_not =
        [](const Problem& problem) {
          return cuda::why_not(problem, runtime::device_info(problem.inputs.query.device.index));
        },
    .forward = sm90::forward,
    .backward = sm90::backward,
    .classify_blocks = cuda::classify_blocks,
};

constexpr Backend kSm80{
    .name = [] { return std::string("sm80"); },
    .why_not = kSm90.why_not,
    .forward = sm80::forward,
    .backward = sm80::backward,
    .classify_blocks = cuda::classify_blocks,
};
#endif

const Backend& backend_on(Device device, [[maybe_unused]] std::string_view op) {
  if (device.kind == Device::Kind::kCpu) return kCpu;
#if KEEL_WITH_CUDA
  return runtime::device_info(device.index).is_hopper() ? kSm90 : kSm80;
#else
  reject_without_cuda(op, device);
#endif
}

const Backend& backend_for(const Problem& problem) {
  const Backend& backend = backend_on(problem.inputs.query.device, "flex_attention");
  require_backend("flex_attention", backend.name(), backend.why_not(problem));
  return backend;
}

}  // namespace

void forward(const Inputs& inputs, const Outputs& outputs, const Context& context) {
  Problem problem = validate(inputs);
  validate_outputs(problem, outputs);
  problem.writes_max_scores = outputs.max_scores.has_value();
  const Backend& backend = backend_for(problem);
  (suits_decoding(problem) ? forward_by_decoding : backend.forward)(problem, outputs, context);
}

void backward(const Inputs& inputs, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  Problem problem = validate(inputs);
  validate_saved(problem, saved);
  validate_gradients(problem, gradients);
  problem.deterministic = gradients.deterministic;
  backend_for(problem).backward(problem, saved, gradients, context);
}

void classify_blocks(const Modification& mask, int64_t queries, int64_t keys,
                     const BlockMask& blocks, const Context& context) {
  const MaskProblem problem = validate_mask(mask, queries, keys, blocks);
  backend_on(blocks.states.device, "create_block_mask").classify_blocks(problem, context);
}

Explanation explain(const Inputs& inputs) {
  const Problem problem = validate(inputs);
  return {.backend = backend_for(problem).name(),
          .program = to_string(*problem.program),
          .decodes = suits_decoding(problem)};
}

}  // namespace keel::attention
