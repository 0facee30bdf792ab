// Compiled code on a device. Only the first call for each source compiles or loads anything.
#pragma once

#include <utility>

#include "base/memo.h"
#include "jit/compile.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::jit {

runtime::Module module_of(const Source& source, int device);

// The kernel that is named like its source.
runtime::Kernel kernel_of(const Source& source, int device);

// The same for `source_of(variant, DeviceInfo)`, which only the first call for each variant writes.
// A kernel that has no variants takes std::monostate.
template <auto source_of, class Variant>
runtime::Kernel kernel_of(const Variant& variant, int device) {
  static Memo<std::pair<int, Variant>, runtime::Kernel> kernels;
  return kernels.get({device, variant}, [&] {
    return kernel_of(source_of(variant, runtime::device_info(device)), device);
  });
}

template <auto source_of, class Variant>
void launch(const Variant& variant, const runtime::LaunchShape& shape,
            const runtime::Stream& stream, const void* arguments) {
  kernel_of<source_of>(variant, stream.device).launch(shape, stream, arguments);
}

}  // namespace keel::jit
