// The public function: validate, then hand the call to the back end of its device.
#include "keel/rotary.h"

#include "base/backend.h"
#include "rotary/cpu/backend.h"
#include "rotary/problem.h"

#if KEEL_WITH_CUDA
#include "rotary/cuda/backend.h"
#endif

namespace keel::rotary {

void rotate(const Inputs& inputs, const TensorView& output, const Context& context) {
  const Problem problem = validate(inputs, output);
  if (output.numel() == 0) return;
  if (output.device.kind == Device::Kind::kCpu) return cpu::run(problem, context);
#if KEEL_WITH_CUDA
  cuda::run(problem, runtime::CallStream(output.device.index, context));
#else
  reject_without_cuda("apply_rotary", output.device);
#endif
}

}  // namespace keel::rotary
