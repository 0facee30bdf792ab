#include "attention/cuda/classify_blocks.h"

#include <algorithm>

#include "attention/cuda/launcher.h"
#include "attention/cuda/limits.h"
#include "base/backend.h"

namespace keel::attention::cuda {

void classify_blocks(const MaskProblem& problem, const Context& context) {
  const TensorView& states = problem.blocks.states;
  const int device = states.device.index;
  require_backend("create_block_mask", "GPU", why_not(problem, runtime::device_info(device)));
  if (states.numel() == 0) return;

  const Launcher launcher(classify_source, problem.program, {.pass = Pass::kClassify},
                          runtime::CallStream(device, context));
  const Shape shape{.batch = states.sizes[0],
                    .heads = states.sizes[1],
                    .queries = problem.queries,
                    .keys = problem.keys};
  const ProgramArguments arguments =
      launcher.bind_program(shape, problem.mask.captures, problem.blocks);
  // A warp takes up to 32 blocks at a time, but only once there are enough warps to fill the GPU.
  constexpr int64_t kEnoughWarps = 1 << 15;
  const int64_t warps = std::max(std::min(states.numel(), kEnoughWarps), states.numel() / 32);
  launcher.launch_warps(launcher.kernels().pass, warps, &arguments);
}

}  // namespace keel::attention::cuda
