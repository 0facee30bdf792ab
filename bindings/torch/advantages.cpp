// The private operators of advantage estimates. They fill tensors that the public ones, in
// python/torchkeel/rnn/_advantages.py, allocate.
#include "keel/advantages.h"

#include <cstdint>

#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

rnn::Rollout rollout_of(const Tensor& state_value, const Tensor& next_state_value,
                        const Tensor& reward, const Tensor& done, const Tensor& terminated,
                        int64_t time_dim) {
  return {view(state_value), view(next_state_value), view(reward),
          view(done),        view(terminated),       static_cast<int>(time_dim)};
}

void gae(const Tensor& state_value, const Tensor& next_state_value, const Tensor& reward,
         const Tensor& done, const Tensor& terminated, int64_t time_dim, double gamma,
         const MaybeTensor& gamma_tensor, double lambda, const MaybeTensor& lambda_tensor,
         Tensor& advantage, Tensor& value_target) {
  rnn::gae(rollout_of(state_value, next_state_value, reward, done, terminated, time_dim),
           {gamma, view(gamma_tensor)}, {lambda, view(lambda_tensor)},
           {view(advantage), view(value_target)}, CallScope(state_value).context());
}

void vtrace(const Tensor& state_value, const Tensor& next_state_value, const Tensor& reward,
            const Tensor& log_pi, const Tensor& log_mu, const Tensor& done,
            const Tensor& terminated, int64_t time_dim, double gamma,
            const MaybeTensor& gamma_tensor, double rho, const MaybeTensor& rho_tensor, double c,
            const MaybeTensor& c_tensor, Tensor& advantage, Tensor& value_target) {
  rnn::vtrace(rollout_of(state_value, next_state_value, reward, done, terminated, time_dim),
              {gamma, view(gamma_tensor)},
              {view(log_pi), view(log_mu), {rho, view(rho_tensor)}, {c, view(c_tensor)}},
              {view(advantage), view(value_target)}, CallScope(state_value).context());
}

}  // namespace

KEEL_REGISTER(as_operator<gae>("_gae_into"), as_operator<vtrace>("_vtrace_into"))

}  // namespace keel::torch_binding
