#pragma once

#include <cstdint>

#include "jpeg/resizing/arguments.h"
#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::jpeg::resizing::cpu {

struct Format {
  DType dtype;
  bool is_cubic;
};

void resize(const Arguments& arguments, int64_t images, Format format, const Context& context);

}  // namespace keel::jpeg::resizing::cpu
