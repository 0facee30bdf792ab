// Checks a call's arguments. Each function throws std::invalid_argument for a wrong one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "attention/problem.h"
#include "base/argument.h"
#include "keel/attention.h"

namespace keel::attention {

// Also compiles the modification.
Problem validate(const Inputs& inputs);

// For the results of `forward`, and for the same tensors when `backward` reads them.
void validate_outputs(const Problem& problem, const Outputs& outputs);
void validate_saved(const Problem& problem, const Outputs& saved);

void validate_gradients(const Problem& problem, const Gradients& gradients);

MaskProblem validate_mask(const Modification& mask, int64_t queries, int64_t keys,
                          const BlockMask& blocks);

// What no back end runs.
std::optional<std::string> why_not_dtype(const Problem& problem);

// The steps that other operators share with flex_attention. Errors name `op`.

// Of tensors with four dimensions.
Shape shape_of(const TensorView& query, const TensorView& key, const TensorView& value);

// All of `validate` but the checks of the three tensors, which gave `shape`.
Problem validate_problem(std::string_view op, const Inputs& inputs, const Shape& shape);

Argument validate_block_mask(std::string_view op, const BlockMask& blocks, const Shape& shape,
                             Device device);

Argument like_output(std::string_view op, const Problem& problem, std::string_view name,
                     const TensorView& tensor);
Argument like_lse(std::string_view op, const Problem& problem, std::string_view name,
                  const TensorView& tensor);

}  // namespace keel::attention
