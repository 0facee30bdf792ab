#include "attention/cpu/backend.h"

#include "attention/cpu/kernels.h"
#include "attention/validate.h"

namespace keel::attention::cpu {

std::optional<std::string> why_not(const Problem& problem) { return why_not_dtype(problem); }

std::string vector_level() { return best_kernels().name; }

}  // namespace keel::attention::cpu
