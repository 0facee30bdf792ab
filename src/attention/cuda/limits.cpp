#include "attention/cuda/limits.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "attention/cuda/layout.h"
#include "attention/cuda/variant.h"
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

// Tables of values that differ between packed sequences have 32-bit offsets too.
std::optional<std::string> why_not_packed_tables(const Problem& problem) {
  const Program& program = *problem.program;
  if (!reads(program, kOnBatch) && program.trainable_loads.empty()) return std::nullopt;
  const int64_t sequences = problem.sequences();
  const int64_t entries =
      table_start(Axis::kDistance, sequences, problem.shape.queries, problem.key_slots());
  if (std::in_range<int32_t>(entries)) return std::nullopt;
  return fmt::format(
      "with a modification that reads b or is trained, queries + key slots + 384 x sequences must "
      "be below 2^31, got {}",
      entries);
}

}  // namespace

std::optional<std::string> why_not_inputs(const Problem& problem, const runtime::DeviceInfo& device,
                                          int most_key_dim) {
  const Shape& shape = problem.shape;
  if (auto reason = why_not_program(*problem.program, shape.queries, shape.keys, device)) {
    return reason;
  }
  if (auto reason = why_not_dtype(problem)) return reason;
  for (const auto& [dim, most] :
       {std::pair{shape.head_dim, most_key_dim}, {shape.value_dim, kMostHeadDim}}) {
    if (dim == 0 || dim > most) {
      return fmt::format("head dimensions must be from 1 to {}, got {}", most, dim);
    }
  }
  return problem.is_packed() ? why_not_packed_tables(problem) : std::nullopt;
}

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  if (auto reason = why_not_inputs(problem, device, kMostHeadDim)) return reason;
  const int64_t tiles = ceil_div(std::max(shape.queries, shape.keys), kStripRows) +
                        (problem.is_packed() ? problem.sequences() + 1 : 0);
  if (shape.batch * shape.heads > kMostTiles / std::max<int64_t>(tiles, 1)) {
    return fmt::format("batch x heads x tiles of {} must be at most {}, got {} x {} x {}",
                       kStripRows, kMostTiles, shape.batch, shape.heads, tiles);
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
