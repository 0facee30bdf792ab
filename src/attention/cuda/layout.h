// Which of a program's values become tables, and where captures and tables lie in its arguments.
#pragma once

#include <vector>

#include "attention/compiler/program.h"
#include "attention/cuda/arguments.h"

namespace keel::attention::cuda {

struct Table {
  NodeId node = 0;
  Axis axis = Axis::kNone;
  bool per_batch = false;
  bool per_head = false;
  int value_bytes = 0;
  int word = 0;  // Of ProgramArguments::words; it holds the table's address.
  int period = 1;
  bool is_packed = false;  // Whether packed sequences lie end to end in it.
};

struct Layout {
  std::vector<int> capture_words;  // The first word of each capture.
  std::vector<Table> value_tables;
  std::vector<Table> bound_tables;
  // For each trainable capture, the first word of its gradient, which is described like a capture.
  std::vector<int> gradient_words;
  // For each trainable load, the table that its terms are summed in, unless its axis is kMany.
  std::vector<Table> sum_tables;
  bool sums_exactly = false;  // Whether those tables and the gradients hold ExactSums, not floats.
  bool is_searched = false;   // Whether a TileSearch reads the bounds.
  int words = 0;

  bool has_tables() const { return !value_tables.empty() || !bound_tables.empty(); }
};

// Whether an int node needs 64 bits.
bool is_wide(const Program& program, NodeId id);

// The captures, their gradients and the tables that are not optional. They may exceed
// kProgramWords.
Layout lay_out_essentials(const Program& program);

// Those, and the worthwhile tables of values whose windows fit in `most_window_bytes`. Paged
// keys get none for each sequence, which would be as large as the whole block table allows.
Layout lay_out_for_tiles(const Program& program, int most_window_bytes, bool is_paged = false);

}  // namespace keel::attention::cuda
