// Checks a call's arguments. Each function throws std::invalid_argument for a wrong one.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "keel/attention.h"

namespace keel::attention {

// Also compiles the modification.
Problem validate(const Inputs& inputs);

// For the results of `forward`, and for the same tensors when `backward` reads them.
void validate_outputs(const Problem& problem, const Outputs& outputs);
void validate_saved(const Problem& problem, const Outputs& saved);

void validate_gradients(const Problem& problem, const Gradients& gradients);

// For another operator, `op`, that has no block mask.
std::shared_ptr<const Program> validate_modification(std::string_view op,
                                                     const Modification& modification,
                                                     Device device, const Shape& shape);

MaskProblem validate_mask(const Modification& mask, int64_t queries, int64_t keys,
                          const BlockMask& blocks);

}  // namespace keel::attention
