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
    const Shape shape{.batch = tiles.states.sizes[0],
                      .heads = tiles.states.sizes[1],
                      .queries = survey.queries,
                      .keys = survey.keys};
    validate_block_mask("explain", *survey.block_mask, shape, cpu).is_contiguous();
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
