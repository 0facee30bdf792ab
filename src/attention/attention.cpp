// The public functions: validate, then hand the call to the first back end that takes it.
#include "keel/attention.h"

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "attention/audit.h"
#include "attention/cpu/backend.h"
#include "attention/decode/decode.h"
#include "attention/validate.h"
#include "base/backend.h"

#if KEEL_WITH_CUDA
#include "attention/cuda/classify_blocks.h"
#include "attention/cuda/limits.h"
#include "attention/sm80/backend.h"
#include "attention/sm90/backend.h"
#include "attention/sm90/eight_bit.h"
#include "attention/sm90/plan.h"
#include "runtime/device_info.h"
#endif

namespace keel::attention {
namespace {

struct Backend {
  Device::Kind kind;
  std::string (*name)(const Problem&);
  std::optional<std::string> (*why_not)(const Problem&);
  decltype(&cpu::forward) forward;
  decltype(&cpu::backward) backward;
};

#if KEEL_WITH_CUDA
template <std::optional<std::string> (*why_not)(const Problem&, const runtime::DeviceInfo&)>
std::optional<std::string> why_not_on_its_gpu(const Problem& problem) {
  return why_not(problem, runtime::device_info(problem.inputs.query.device.index));
}

std::string name_on_hopper(const Problem& problem) {
  return sm90::runs_in_8_bits(problem) && !suits_decoding(problem) ? "sm90/8bit" : "sm90";
}
#endif

// The fastest first. The last for a kind of device takes the most, so a refusal gives its reason.
constexpr auto kBackends = std::to_array<Backend>({
#if KEEL_WITH_CUDA
    {Device::Kind::kCuda, name_on_hopper, why_not_on_its_gpu<sm90::why_not>, sm90::forward,
     sm90::backward},
    {Device::Kind::kCuda, [](const Problem&) { return std::string("sm80"); },
     why_not_on_its_gpu<cuda::why_not>, sm80::forward, sm80::backward},
#endif
    {Device::Kind::kCpu, [](const Problem&) { return "cpu/" + cpu::vector_level(); }, cpu::why_not,
     cpu::forward, cpu::backward},
});

const Backend& backend_for(const Problem& problem) {
  const Device device = problem.inputs.query.device;
  const std::string_view op = problem.is_packed() ? "varlen_attn" : "flex_attention";
  const Backend* refuser = nullptr;
  std::optional<std::string> reason;
  for (const Backend& backend : kBackends) {
    if (backend.kind != device.kind) continue;
    const std::optional<std::string> own = backend.why_not(problem);
    if (!own) return backend;
    // A limit that the back ends share is reported for the one that the user expects.
    if (own != reason) refuser = &backend;
    reason = own;
  }
  if (refuser == nullptr) reject_without_cuda(op, device);
  require_backend(op, refuser->name(problem), reason);
  return *refuser;
}

// With no heads the keys are unused, just as when each key head has one head with no queries.
Problem with_some_heads(Problem problem) {
  if (problem.shape.heads > 0 || problem.inputs.query.device.kind == Device::Kind::kCpu) {
    return problem;
  }
  problem.shape.heads = problem.shape.key_heads;
  problem.shape.queries = 0;
  problem.inputs.packing.reset();
  problem.keys = {};
  return problem;
}

}  // namespace

void forward(const Inputs& inputs, const Outputs& outputs, const Context& context) {
  Problem problem = validate(inputs);
  validate_outputs(problem, outputs);
  problem.writes_max_scores = outputs.max_scores.has_value();
  const Backend& backend = backend_for(problem);
  const auto run = suits_decoding(problem) ? forward_by_decoding : backend.forward;
  run_audited(problem, outputs, context,
              [&](const Problem& call, const Outputs& results) { run(call, results, context); });
}

void backward(const Inputs& inputs, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  Problem problem = validate(inputs);
  validate_saved(problem, saved);
  validate_gradients(problem, gradients);
  problem.deterministic = gradients.deterministic;
  const Backend& backend = backend_for(problem);
  if (problem.shape.batch == 0 || problem.shape.key_heads == 0) return;
  backend.backward(with_some_heads(problem), saved, gradients, context);
}

void classify_blocks(const Modification& mask, int64_t queries, int64_t keys,
                     const BlockMask& blocks, const Context& context) {
  const MaskProblem problem = validate_mask(mask, queries, keys, blocks);
  const std::optional<Problem> audit = plan_audit(problem);
  if (blocks.states.device.kind == Device::Kind::kCpu) {
    cpu::classify_blocks(problem, context);
  } else {
#if KEEL_WITH_CUDA
    cuda::classify_blocks(problem, context);
#else
    reject_without_cuda("create_block_mask", blocks.states.device);
#endif
  }
  if (audit) run_audit(*audit, nullptr, context);
}

Explanation explain(const Inputs& inputs) {
  const Problem problem = validate(inputs);
  return {.backend = backend_for(problem).name(problem),
          .program = to_string(*problem.program),
          .decodes = suits_decoding(problem)};
}

}  // namespace keel::attention
