// A program as CUDA source.
#pragma once

#include <string>

#include "attention/compiler/program.h"
#include "attention/cuda/layout.h"
#include "attention/cuda/variant.h"

namespace keel::attention::cuda {

// Defines `struct Rendered`, which meets the contract in kernels/program.cuh.
std::string render(const Program& program, const Layout& layout, const Variant& variant);

}  // namespace keel::attention::cuda
