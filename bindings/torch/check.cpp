// The private operator behind torchkeel.check.
#include "keel/check.h"

#include <torch/csrc/stable/library.h>

#include <cstdint>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

void check_gpu(int64_t index) {
  const Device device{.kind = Device::Kind::kCuda, .index = static_cast<int>(index)};
  check(device, CallScope(device).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) { library.def("_check_gpu(int index) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_check_gpu", KEEL_BOX(&check_gpu));
}

}  // namespace keel::torch_binding
