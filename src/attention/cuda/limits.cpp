#include "attention/cuda/limits.h"

#include <fmt/format.h>

#include <algorithm>

#include "attention/cuda/layout.h"
#include "attention/validate.h"
#include "base/arithmetic.h"

namespace keel::attention::cuda {
namespace {

// Positions, and counts of tiles, are 32-bit in the kernels. Addresses are 64-bit.
constexpr int64_t kMostPositions = int64_t{1} << 29;
constexpr int64_t kMostTiles = int64_t{1} << 30;

std::optional<std::string> why_not_program(const Program& program, int64_t queries, int64_t keys,
                                           const runtime::DeviceInfo& device) {
  if (auto reason = runtime::why_no_tensor_cores(device)) return reason;
  if (std::max(queries, keys) > kMostPositions) {
    return fmt::format("lengths must be at most {}, got {} and {}", kMostPositions, queries, keys);
  }
  if (const int words = lay_out_essentials(program).words; words > kProgramWords) {
    return fmt::format(
        "the {} captured tensors need {} words of kernel arguments, and there are {}; stack some "
        "of them into one tensor",
        program.signature.captures.size(), words, kProgramWords);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> why_not_inputs(const Problem& problem, int step,
                                          const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  if (auto reason = why_not_program(*problem.program, shape.queries, shape.keys, device)) {
    return reason;
  }
  if (auto reason = why_not_dtype(problem)) return reason;
  for (const int64_t dim : {shape.head_dim, shape.value_dim}) {
    if (dim == 0 || dim > kWideHeadDim || dim % step != 0) {
      return fmt::format("head dimensions must be {}from {} to {}, got {}",
                         step == 1 ? "" : fmt::format("multiples of {} ", step), step, kWideHeadDim,
                         dim);
    }
  }
  return std::nullopt;
}

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const int step = problem.inputs.query.dtype == DType::kFloat32 ? 1 : kHeadDimStep;
  if (auto reason = why_not_inputs(problem, step, device)) return reason;
  const int64_t tiles = ceil_div(std::max(shape.queries, shape.keys), kGranule);
  if (shape.batch * shape.heads > kMostTiles / std::max<int64_t>(tiles, 1)) {
    return fmt::format("batch x heads x tiles must be at most {}, got {} x {} x {}", kMostTiles,
                       shape.batch, shape.heads, tiles);
  }
  return std::nullopt;
}

std::optional<std::string> why_not(const MaskProblem& problem, const runtime::DeviceInfo& device) {
  const TensorView& states = problem.blocks.states;
  if (states.sizes[0] * states.sizes[1] > kMostTiles) {
    return fmt::format("batch x heads must be at most {}, got {} x {}", kMostTiles, states.sizes[0],
                       states.sizes[1]);
  }
  return why_not_program(*problem.program, problem.queries, problem.keys, device);
}

}  // namespace keel::attention::cuda
