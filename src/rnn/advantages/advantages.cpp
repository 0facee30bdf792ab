// The public functions: validate, lay out, then hand the scan to the back end of the tensors'
// device.
#include "keel/advantages.h"

#include <array>
#include <string_view>

#include "base/argument.h"
#include "base/backend.h"
#include "base/dtype.h"
#include "rnn/advantages/cpu/backend.h"
#include "rnn/advantages/layout.h"

#if KEEL_WITH_CUDA
#include "rnn/advantages/cuda/backend.h"
#include "runtime/call_stream.h"
#endif

namespace keel::rnn {
namespace {

using namespace advantages;

constexpr std::array kFactorTypes{DType::kFloat32, DType::kFloat64};
constexpr std::array<std::string_view, kRoles> kNames{
    "state_value", "next_state_value", "reward",    "done",        "terminated",
    "log_pi",      "log_mu",           "advantage", "value_target"};

void validate(std::string_view op, const Tensors& tensors, int time_dim) {
  const TensorView& value = *tensors[kValue];
  const Argument model(op, kNames[kValue], value);
  model.has_dtype_in(kWideFloatsAndDouble);
  require(time_dim >= 0 && time_dim < value.rank,
          "{}: time_dim must be a dimension of state_value, which has shape {}, got {}", op,
          model.sizes(), time_dim);

  for (int role = kValue + 1; role < kRoles; ++role) {
    if (tensors[role] == nullptr) continue;
    const Argument argument(op, kNames[role], *tensors[role]);
    argument.has_dtype(role == kDone || role == kTerminated ? DType::kBool : value.dtype)
        .is_on(value.device);
    const bool is_result = role == kAdvantage || role == kTarget;
    const auto fits = [&](int64_t size, int64_t wanted) {
      return size == wanted || (size == 1 && !is_result);
    };
    if (!std::ranges::equal(argument.sizes(), model.sizes(), fits)) {
      argument.reject("have the shape of state_value, {}{}, got {}", model.sizes(),
                      is_result ? "" : ", or 1 in place of some sizes", argument.sizes());
    }
    if (is_result) argument.is_writable();
  }
}

Number number_of(std::string_view op, std::string_view name, const Factor& factor, Device device) {
  Number number{factor.value, nullptr, nullptr};
  if (!factor.tensor) return number;
  const TensorView& tensor = *factor.tensor;
  const Argument argument(op, name, tensor);
  argument.has_shape({}).has_dtype_in(kFactorTypes);
  if (tensor.dtype == DType::kFloat32) {
    number.as_float = static_cast<const float*>(tensor.data);
  } else {
    number.as_double = static_cast<const double*>(tensor.data);
  }
  if (tensor.device.kind == Device::Kind::kCpu) return {number.read(), nullptr, nullptr};
  argument.is_on(device);
  return number;
}

// `policies` is null for GAE.
void estimate(std::string_view op, const Rollout& rollout, const Factor& gamma,
              const Factor& lambda, const Policies* policies, const Estimates& estimates,
              const Context& context) {
  const Tensors tensors{&rollout.state_value,
                        &rollout.next_state_value,
                        &rollout.reward,
                        &rollout.done,
                        &rollout.terminated,
                        policies ? &policies->log_pi : nullptr,
                        policies ? &policies->log_mu : nullptr,
                        &estimates.advantage,
                        &estimates.value_target};
  validate(op, tensors, rollout.time_dim);
  const TensorView& value = rollout.state_value;
  const bool is_empty = value.numel() == 0;

  Scan scan = is_empty ? Scan{} : lay_out(tensors, rollout.time_dim);
  scan.is_vtrace = policies != nullptr;
  scan.gamma = number_of(op, "gamma", gamma, value.device);
  scan.lambda = number_of(op, policies ? "c_thresh" : "lmbda", lambda, value.device);
  if (policies) scan.rho_limit = number_of(op, "rho_thresh", policies->rho_threshold, value.device);
  if (is_empty) return;

  if (value.device.kind == Device::Kind::kCpu) {
    return advantages::cpu::run(scan, value.dtype, context);
  }
#if KEEL_WITH_CUDA
  advantages::cuda::run(scan, value.dtype, runtime::CallStream(value.device.index, context));
#else
  reject_without_cuda(op, value.device);
#endif
}

}  // namespace

void gae(const Rollout& rollout, const Factor& gamma, const Factor& lambda,
         const Estimates& estimates, const Context& context) {
  estimate("gae", rollout, gamma, lambda, nullptr, estimates, context);
}

void vtrace(const Rollout& rollout, const Factor& gamma, const Policies& policies,
            const Estimates& estimates, const Context& context) {
  estimate("vtrace", rollout, gamma, policies.c_threshold, &policies, estimates, context);
}

}  // namespace keel::rnn
