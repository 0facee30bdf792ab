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
  problem.inputs.query.dtype = problem.inputs.key.dtype = DType::kBFloat16;
  problem.shape = shape;
  problem.program = compile("", {});
  return problem;
}

inline void pack(Problem& problem, int64_t sequences) {
  problem.shape.batch = 1;
  problem.inputs.packing.emplace().query_starts.sizes[0] = sequences + 1;
}

// A contiguous pool of [pages, page_size, key_heads, dim], whose data is never read.
inline void page(Problem& problem, int64_t page_size, int64_t pages = 64) {
  const Shape& shape = problem.shape;
  const auto pool = [&](int64_t dim) {
    const int64_t token = shape.key_heads * dim;
    return TensorView{.dtype = problem.inputs.key.dtype,
                      .device = {},
                      .rank = 4,
                      .sizes = {pages, shape.key_heads, page_size, dim},
                      .strides = {page_size * token, dim, token, 1}};
  };
  problem.inputs.key = pool(shape.head_dim);
  problem.inputs.value = pool(shape.value_dim);
  problem.keys.page_table.emplace();
}

// What a call differs by, as far as its kernels go.
struct Call {
  cuda::Pass pass = cuda::Pass::kForward;
  DType dtype = DType::kBFloat16;
  int head_dim = 128;
  int value_dim = head_dim;
  int block = 0;  // The size of a block mask's blocks, if there is one.
  bool packed = false;
  int page_size = 0;
  bool drops = false;
  bool finds_max_scores = false;
  bool deterministic = false;
  DType cache_dtype = dtype;
};

struct KernelTracer : Tracer {
  bool trains = false;  // Whether kFloats and kDoubles are trainable.

  Value causal_documents() const { return equal(load(kInt64s, q), load(kInt64s, k)) & (k <= q); }

  Value earlier_time() const { return load(kDoubles, k) <= load(kDoubles, q); }

  Value every_operation_on_doubles() const {
    const Value age = load(kDoubles, q) - load(kDoubles, k);
    Value x = age + call(Op::kExp, to_double(q - k) * 0.1);
    for (auto op = Op::kNeg; op <= Op::kErfc; op = static_cast<Op>(static_cast<int>(op) + 1)) {
      const bool is_binary = is_among(op, Op::kAdd, Op::kPow) || is_among(op, Op::kDiv, Op::kAtan2);
      const bool is_unary =
          op <= Op::kAbs || is_among(op, Op::kFloor, Op::kRound) || op >= Op::kSqrt;
      if (is_binary) x = call(op, x, age);
      if (is_unary) x = x + call(op, x);
    }
    return to_float(x) + to_float(to_int(age));
  }

  Problem problem_for(Value score, Value mask, const Call& call) const {
    Problem problem = plain_problem({4, 32, 8, 8192, 8192, call.head_dim, call.value_dim});
    problem.inputs.query.dtype = call.dtype;
    problem.inputs.key.dtype = call.cache_dtype;
    if (call.block > 0) problem.inputs.block_mask = {{}, call.block, call.block};
    if (call.packed) pack(problem, 16);
    if (call.page_size > 0) page(problem, call.page_size);
    if (call.drops) problem.dropout.emplace();
    problem.writes_max_scores = call.finds_max_scores;
    problem.deterministic = call.deterministic;
    Signature signature = signature_with(24, call.block > 0);
    signature.captures[kFloats].trainable = signature.captures[kDoubles].trainable = trains;
    problem.program = compile(text(score, mask), signature);
    return problem;
  }
};

}  // namespace keel::attention::compiler_test
