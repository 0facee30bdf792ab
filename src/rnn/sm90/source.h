// The CUDA source of each kernel.
#pragma once

#include <utility>

#include "base/memo.h"
#include "jit/modules.h"
#include "rnn/sm90/plan.h"

namespace keel::rnn::sm90 {

jit::Source loop_source(const Variant& variant);
jit::Source pack_source(const Variant& variant);
jit::Source bias_source(const Variant& variant);
jit::Source step_source(const Variant& variant);

struct ProductVariant {
  Precision precision = Precision::kTf32x3;
  bool left_transposed = false;
  bool right_transposed = false;
  bool aligned = true;

  auto operator<=>(const ProductVariant&) const = default;
};

jit::Source product_source(const ProductVariant& variant);
jit::Source partial_sums_source(const ProductVariant& variant);

// Only the first call for each variant writes its source.
template <auto source_of, class Key>
runtime::Kernel kernel_of(const Key& variant, int device) {
  static Memo<std::pair<int, Key>, runtime::Kernel> kernels;
  return kernels.get({device, variant}, [&] { return jit::kernel_of(source_of(variant), device); });
}

}  // namespace keel::rnn::sm90
