#include "attention/cuda/work_list.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/fault_log.h"

namespace keel::attention::cuda {
namespace {

// Each half of L2 keeps its own copy of what its multiprocessors read, and held tiles need room.
constexpr int kL2Fraction = 3;

// Graphs pad their boundaries with empty sequences, up to one for each token. A grid therefore has
// blocks for twice the whole tiles and these, and the blocks share any further ones.
constexpr int64_t kSpareTiles = 64;

// Each packed sequence, and the rest after them, may end in a part of a tile.
int64_t most_tiles(const Problem& problem, int64_t rows, int64_t tile_rows) {
  return rows / tile_rows + problem.sequences() + 1;
}

Band band_of(const Window& window) {
  const auto side = [](int64_t keys) {
    return static_cast<int>(keys < 0 ? kUnbounded : std::min<int64_t>(keys, kUnbounded));
  };
  return {side(window.left), side(window.right)};
}

Scales scales_of(const std::optional<TensorView>& tensor) {
  if (!tensor) return {};
  return {static_cast<const float*>(tensor->data), {tensor->strides[0], tensor->strides[1]}};
}

}  // namespace

WorkList plan_work_list(const Problem& problem, bool holds_keys, const TileShape& shape,
                        int64_t row_bytes, const runtime::DeviceInfo& device) {
  const Shape& sizes = problem.shape;
  const Tiles held = holds_keys ? shape.keys : shape.queries;
  const int64_t held_rows = holds_keys ? sizes.keys : sizes.queries;
  const int64_t slices_per_key_head = holds_keys ? 1 : sizes.group() / shape.heads;
  const int64_t tiles =
      problem.is_packed() ? most_tiles(problem, held_rows, held.rows) : held.count(held_rows);
  WorkList list{
      .schedule = {.claimed = nullptr,
                   .entries = nullptr,
                   .slices = static_cast<int>(sizes.batch * sizes.key_heads * slices_per_key_head),
                   .tiles = static_cast<int>(tiles),
                   .slices_per_round = 0,
                   .last_round_items = has_equal_items(problem) ? 0 : 2 * device.multiprocessors,
                   .splits = 1},
      .holds_keys = holds_keys,
      .tile_rows = static_cast<int>(held.rows),
      .rows_in_l2 = static_cast<int>(device.l2_bytes / kL2Fraction / row_bytes),
      .slices_per_key_head = static_cast<int>(slices_per_key_head),
      .grid_tiles = static_cast<int>(
          problem.is_packed() ? std::min(tiles, 2 * (held_rows / held.rows) + kSpareTiles) : tiles),
      .most_decoded = 0};
  fit_rounds(problem, list);
  return list;
}

bool has_equal_items(const Problem& problem) {
  const Program& program = *problem.program;
  return program.graph[program.keep].op == Op::kConst && !problem.is_packed();
}

void fit_rounds(const Problem& problem, WorkList& list) {
  const int64_t streamed = list.holds_keys ? problem.shape.queries : problem.shape.keys;
  list.schedule.slices_per_round = list.slices_per_round(static_cast<int>(streamed));
}

WorkList plan_support(const Problem& problem, unsigned period, const runtime::DeviceInfo& device) {
  const int64_t row_bytes = 2 * (problem.shape.head_dim + problem.shape.value_dim);
  return plan_work_list(problem, /*holds_keys=*/false, {{kSupportQueries, period}, {}}, row_bytes,
                        device);
}

SequenceArguments bind_sequences(const Problem& problem, std::span<WorkList> lists,
                                 const runtime::CallStream& stream) {
  const KeySource& keys = problem.keys;
  const TensorView& pool = problem.inputs.key;
  const bool may_fault = problem.is_packed() || keys.lengths || keys.page_table;
  SequenceArguments sequences{
      .packed = nullptr,
      .key_slots = static_cast<int>(problem.key_slots()),
      .band = band_of(problem.window),
      .page_table = {indices(keys.page_table), static_cast<int>(pool.sizes[0]),
                     static_cast<int>(pool.sizes[2])},
      .key_scales = scales_of(keys.scales.key),
      .value_scales = scales_of(keys.scales.value),
      .faults = may_fault ? runtime::fault_log(stream.device, problem.op) : device::FaultLog{}};
  if (!problem.is_packed()) return sequences;

  ListingArguments listing{
      .query_starts = indices(problem.inputs.packing->query_starts),
      .key_starts = indices(keys.starts),
      .key_lengths = indices(keys.lengths),
      .sequences = static_cast<int>(problem.sequences()),
      .queries = static_cast<int>(problem.shape.queries),
      .keys = static_cast<int>(problem.shape.keys),
      .is_paged = keys.page_table.has_value(),
      .band = sequences.band,
      .faults = sequences.faults,
      .records = stream.allocate<Sequence>((problem.sequences() + 1) * sizeof(Sequence)),
      .lists = {}};
  for (WorkList& list : lists) {
    list.schedule.entries = stream.allocate<WorkEntry>(list.schedule.tiles * sizeof(WorkEntry));
  }
  std::ranges::copy(lists, std::begin(listing.lists));
  jit::launch<listing_source>(
      std::monostate{}, {.blocks = static_cast<unsigned>(lists.size()), .threads = kListingThreads},
      stream, &listing);
  sequences.packed = listing.records;
  return sequences;
}

IndexTensor indices(const std::optional<TensorView>& tensor) {
  if (!tensor) return {};
  return {.data = tensor->data,
          .strides = {tensor->strides[0], tensor->rank > 1 ? tensor->strides[1] : 0},
          .is_wide = tensor->dtype == DType::kInt64};
}

jit::Source listing_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_list", "attention/cuda", "listing", "kListingThreads",
                            "ListingArguments", "list_tiles", device);
}

}  // namespace keel::attention::cuda
