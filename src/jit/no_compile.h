// TORCHKEEL_NO_COMPILE=1 makes `compile` throw for a kernel that is not in the cache.
#pragma once

#include "jit/compile.h"

namespace keel::jit {

// Throws std::invalid_argument if the variable is neither empty, 0 nor 1.
bool is_compiling_forbidden();

// As `compile`, whatever the variable is.
Binary compile_ahead(const Source& source);

}  // namespace keel::jit
