#include "attention/cpu/classify_blocks.h"
#include "attention/validate.h"
#include "base/argument.h"
#include "keel/attention_survey.h"

namespace keel::attention {

void survey_tiles(const Survey& survey, const BlockMask& tiles, const Context& context) {
  const Device cpu{.kind = Device::Kind::kCpu};
  Argument("explain", "the tiles", tiles.states).is_on(cpu);
  MaskProblem problem = validate_mask(survey.modification, survey.queries, survey.keys, tiles);
  if (survey.block_mask) {
    validate_mask({}, survey.queries, survey.keys, *survey.block_mask);
    const Argument states("explain", "the block mask", survey.block_mask->states);
    states.is_on(cpu);
    for (const int dim : {0, 1}) {
      const int64_t size = states.sizes()[dim];
      const int64_t wanted = tiles.states.sizes[dim];
      if (size != 1 && size != wanted) {
        states.reject("have size 1 or {} in dimension {}, got {}", wanted, dim, size);
      }
    }
    Signature signature = problem.program->signature;
    signature.has_block_mask = true;
    problem.program = compile(survey.modification.program, signature);
  }
  cpu::classify(problem,
                {.block_mask = survey.block_mask ? &*survey.block_mask : nullptr,
                 .exact = survey.exact,
                 .overhang_is_masked = false},
                context);
}

}  // namespace keel::attention
