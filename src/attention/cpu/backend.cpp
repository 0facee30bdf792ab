#include "attention/cpu/backend.h"

#include <fmt/format.h>

#include <algorithm>

#include "attention/cpu/kernels.h"
#include "base/dtype.h"

namespace keel::attention::cpu {

std::optional<std::string> why_not(const Problem& problem) {
  const DType dtype = problem.inputs.query.dtype;
  if (std::ranges::find(kWideFloats, dtype) != kWideFloats.end()) return std::nullopt;
  return fmt::format("the dtype must be float32, bfloat16 or float16, but is {}",
                     keel::name_of(dtype));
}

std::string vector_level() { return best_kernels().name; }

}  // namespace keel::attention::cpu
