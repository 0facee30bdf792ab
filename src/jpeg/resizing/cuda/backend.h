// Resizing on a GPU, in one launch. The batch is not empty.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "jit/compile.h"
#include "jpeg/resizing/arguments.h"
#include "keel/context.h"
#include "keel/tensor.h"
#include "runtime/device_info.h"

namespace keel::jpeg::resizing::cuda {

std::optional<std::string> why_not(const Arguments& arguments, int64_t images,
                                   const runtime::DeviceInfo& device);

struct Variant {
  DType dtype;
  bool is_cubic = false;

  auto operator<=>(const Variant&) const = default;
};

jit::Source source(Variant variant, const runtime::DeviceInfo& device);

// `arguments.regions` is in host memory.
void resize(Arguments arguments, int64_t images, Variant variant, int device,
            const Context& context);

}  // namespace keel::jpeg::resizing::cuda
