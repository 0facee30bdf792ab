// Problems to plan and programs to compile, for the tests of every GPU back end.
#pragma once

#include <memory>

#include "attention/compiler/tracer.h"
#include "attention/cuda/variant.h"
#include "attention/problem.h"

namespace keel::attention::compiler_test {

// In bfloat16, with no modification. Planners read no tensor.
inline Problem plain_problem(const Shape& shape) {
  Problem problem;
  problem.inputs.query.dtype = DType::kBFloat16;
  problem.shape = shape;
  problem.program = compile("", {});
  return problem;
}

struct KernelTracer : Tracer {
  bool trains = false;  // Whether kFloats is trainable.

  Value causal_documents() const { return equal(load(kInt64s, q), load(kInt64s, k)) & (k <= q); }

  std::shared_ptr<const Program> program_for(Value score, Value mask,
                                             const cuda::Variant& variant) const {
    Signature signature = signature_with(24, variant.blocks != cuda::Blocks::kNone);
    signature.captures[kFloats].trainable = trains;
    return compile(text(score, mask), signature);
  }
};

}  // namespace keel::attention::compiler_test
