// The private operator behind torchkeel.check.
#include "keel/check.h"

#include <cstdint>

#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

void check_gpu(int64_t index) {
  const Device device{.kind = Device::Kind::kCuda, .index = static_cast<int>(index)};
  check(device, CallScope(device).context());
}

}  // namespace

KEEL_REGISTER(as_operator<check_gpu>("_check_gpu"))

}  // namespace keel::torch_binding
