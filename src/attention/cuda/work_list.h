// Cuts a call into work items, and finds where its sequences lie.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "attention/cuda/arguments.h"
#include "attention/problem.h"
#include "jit/compile.h"
#include "runtime/call_stream.h"

namespace keel::attention::cuda {

// For items that hold a tile of `shape`'s queries, or of its keys. They stream `row_bytes` for each
// row of the other side and each key head. The problem has at least one head.
WorkList plan_work_list(const Problem& problem, bool holds_keys, const TileShape& shape,
                        int64_t row_bytes, const runtime::DeviceInfo& device);

bool has_equal_items(const Problem& problem);

// After a change to the slices or to `rows_in_l2`.
void fit_rounds(const Problem& problem, WorkList& list);

// For the small kernels, which have a block for each tile of kSupportQueries.
WorkList plan_support(const Problem& problem, unsigned period, const runtime::DeviceInfo& device);

inline unsigned count_items(const WorkList& list) {
  return list.schedule.slices * list.schedule.tiles;
}

// For a kernel that takes its items through `for_each_own_item`.
inline unsigned count_blocks(const WorkList& list) {
  return list.schedule.slices * list.grid_tiles;
}

// For packed sequences, this queues the kernel that describes them and gives `lists` their entries.
SequenceArguments bind_sequences(const Problem& problem, std::span<WorkList> lists,
                                 const runtime::CallStream& stream);

IndexTensor indices(const std::optional<TensorView>& tensor);

jit::Source listing_source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
