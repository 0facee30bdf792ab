// The private operator behind the tiles and the picture of
// python/torchkeel/attention/_explanation.py.
#include "keel/attention_survey.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

void survey_tiles(const std::string& program, const std::vector<Tensor>& captures,
                  const MaybeTensor& block_states, int64_t query_block, int64_t key_block,
                  int64_t queries, int64_t keys, bool exact, int64_t query_tile, int64_t key_tile,
                  const Tensor& tiles) {
  const std::vector<TensorView> captured = views(captures);
  attention::Survey survey{{program, captured}, std::nullopt, queries, keys, exact};
  if (block_states) survey.block_mask = {view(*block_states), query_block, key_block};
  attention::survey_tiles(survey, {view(tiles), query_tile, key_tile}, CallScope(tiles).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def(
      "_survey_tiles_into(str program, Tensor[] captures, Tensor? block_states, int query_block, "
      "int key_block, int queries, int keys, bool exact, int query_tile, int key_tile, "
      "Tensor(a!) tiles) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_survey_tiles_into", KEEL_BOX(&survey_tiles));
}

}  // namespace keel::torch_binding
