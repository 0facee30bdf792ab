// The logarithm of a softmax's denominator, as the backward pass needs it.
#pragma once

#include <cmath>

namespace keel::attention::cpu {

struct Lse {
  float rounded;
  float residual;  // What the rounding lost.
};

// `sum` is that of exp(score - max), and zero for a query with no key.
inline Lse lse_of(double max, double sum) {
  const double log_sum = std::log(sum);
  const auto rounded = static_cast<float>(max + log_sum);
  // In this order a huge maximum cancels before it can swallow the logarithm.
  return {rounded, sum == 0 ? 0 : static_cast<float>((max - rounded) + log_sum)};
}

}  // namespace keel::attention::cpu
