#pragma once

#include <cstdint>

#include "jpeg/resizing/arguments.h"
#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::jpeg::resizing::cpu {

void resize(const Arguments& arguments, int64_t images, DType dtype, const Context& context);

}  // namespace keel::jpeg::resizing::cpu
