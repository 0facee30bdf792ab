// A validated call, as the back ends receive it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "attention/compiler/program.h"
#include "attention/dropout.h"
#include "device/fault.h"
#include "keel/attention.h"

namespace keel::attention {

// Each extent is below 2^31. A back end takes any that is zero. Packed sequences have a batch of
// one, which holds all their queries and keys. With a page table, `keys` is one sequence's
// capacity.
struct Shape {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;

  int64_t group() const { return heads / key_heads; }  // Heads for each key head.
};

// Where each sequence's keys and values lie. With none of these, sequence b is all of batch b.
// The tensors are int32 or int64, and no value in them has been checked.
struct KeySource {
  // [sequences + 1]. With pages only their steps count, and they are not set beside `lengths`.
  std::optional<TensorView> starts{};
  std::optional<TensorView> lengths{};     // [sequences]
  std::optional<TensorView> page_table{};  // [sequences, pages of a sequence]
  CacheScales scales{};                    // Each is [sequences, key_heads].
};

struct Problem {
  Inputs inputs;  // Captures that the program loads from are not empty, unless no pair exists.
  Shape shape;
  std::shared_ptr<const Program> program;
  std::optional<DropoutRule> dropout{};  // Set if and only if `inputs.dropout` is.
  bool writes_max_scores = false;        // Only in the forward pass.
  bool deterministic = false;            // Only in the backward pass.
  KeySource keys{};
  Window window{};  // Each side is -1 or below 2^31. Only for packed sequences and in decoding.
  device::Operator op = device::Operator::kFlexAttention;  // For faults.

  bool is_packed() const { return inputs.packing.has_value(); }
  int64_t sequences() const {
    return inputs.packing ? inputs.packing->query_starts.sizes[0] - 1 : shape.batch;
  }
  // The queries that the modification may be asked about are below this. In decoding, they have
  // the last positions of a sequence of any length.
  int64_t positions() const { return keys.lengths && !is_packed() ? shape.keys : shape.queries; }
  // Of all packed sequences together. With pages, `shape.keys` is the capacity of each.
  int64_t key_slots() const { return shape.keys * (keys.page_table ? sequences() : 1); }

  // Where the mask is the same for all, an audit looks only at the first.
  int64_t audited_sequences() const {
    return is_packed() || keys.lengths || masks_by(kOnBatch, 0) ? sequences() : 1;
  }
  int64_t audited_heads() const { return masks_by(kOnHead, 1) ? shape.heads : 1; }

  bool masks_by(Dependence leaf, int dim_of_blocks) const {
    return (program->graph.dependence[program->keep] & leaf) != 0 ||
           (inputs.block_mask && inputs.block_mask->states.sizes[dim_of_blocks] > 1);
  }
};

// A call of classify_blocks. The program is compiled without a block mask.
struct MaskProblem {
  Modification mask;
  int64_t queries = 0;
  int64_t keys = 0;
  BlockMask blocks;
  std::shared_ptr<const Program> program;
};

}  // namespace keel::attention
