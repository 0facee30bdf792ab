// The CUDA source of each kernel.
#pragma once

#include <variant>

#include "jit/compile.h"
#include "rnn/sm80/plan.h"

namespace keel::rnn::sm80 {

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device);
jit::Source pack_source(const Variant& variant, const runtime::DeviceInfo& device);
jit::Source bias_source(const Variant& variant, const runtime::DeviceInfo& device);
jit::Source step_source(const Variant& variant, const runtime::DeviceInfo& device);

struct ProductVariant {
  Precision precision = Precision::kTf32x3;
  bool left_transposed = false;
  bool right_transposed = false;
  bool aligned = true;

  auto operator<=>(const ProductVariant&) const = default;
};

jit::Source product_source(const ProductVariant& variant, const runtime::DeviceInfo& device);
jit::Source partial_sums_source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

}  // namespace keel::rnn::sm80
