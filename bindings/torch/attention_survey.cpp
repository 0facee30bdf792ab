// The private operator behind the tiles and the picture of
// python/torchkeel/attention/_explanation.py.
#include "keel/attention_survey.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

void survey_tiles(const std::string& program, const std::vector<Tensor>& captures,
                  const MaybeTensor& block_states, int64_t query_block, int64_t key_block,
                  int64_t queries, int64_t keys, bool exact, int64_t query_tile, int64_t key_tile,
                  Tensor& tiles) {
  const std::vector<TensorView> captured = views(captures);
  attention::Survey survey{{program, captured}, std::nullopt, queries, keys, exact};
  if (block_states) survey.block_mask = {view(*block_states), query_block, key_block};
  attention::survey_tiles(survey, {view(tiles), query_tile, key_tile}, CallScope(tiles).context());
}

}  // namespace

KEEL_REGISTER(as_operator<survey_tiles>("_survey_tiles_into"))

}  // namespace keel::torch_binding
