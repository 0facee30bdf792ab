// The order of the steps, and how threads share the work.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/cpu/work.h"
#include "keel/rnn.h"
#include "rnn/problem.h"

namespace keel::rnn::cpu {

struct Tile {
  Range rows;
  Range columns;

  Tile moved(int64_t down, int64_t right = 0) const {
    return {{rows.first + down, rows.count}, {columns.first + right, columns.count}};
  }

  // The parts before `row` and from it on. Either may be empty.
  Tile above(int64_t row) const {
    return {{rows.first, std::clamp<int64_t>(row - rows.first, 0, rows.count)}, columns};
  }
  Tile below(int64_t row) const {
    const int64_t skipped = above(row).rows.count;
    return {{rows.first + skipped, rows.count - skipped}, columns};
  }
};

// Tiles start at multiples of this column, and so at the start of a panel and of a cache line.
inline constexpr int64_t kTileColumns = 64;

// A turn is a step's place in the order that the layer takes them: in reverse, turn 0 is the last
// step. Tensors are seen as the rows of one step after another, so a step is named by its first
// row.
class Timeline {
 public:
  Timeline(const Layer& layer, const Problem& problem);

  int64_t row_of(int64_t turn) const { return start_of(step_of(turn)); }

  Range rows_of(Range turns) const {
    const int64_t first = step_of(reverse_ ? turns.end() - 1 : turns.first);
    return {start_of(first), start_of(first + turns.count) - start_of(first)};
  }

  // The first so many sequences take a turn. Only packed ones may be fewer than all.
  int64_t sequences_at(int64_t turn) const {
    return turn < 0 || turn >= steps_ ? 0 : rows_of({turn, 1}).count;
  }

  // Where the caller's tensors have a row.
  bool keeps_order() const { return !batch_first_; }
  int64_t stored_row(int64_t row) const {
    return batch_first_ ? row % batch_ * steps_ + row / batch_ : row;
  }

  // Calls `visit(line, row)` for each row of `tile` whose sequence is reset on entering `turn`.
  // `line` is that part of the tile, and `row` is the boundary's first row in `reset_states`.
  template <typename Visit>
  void for_each_reset(int64_t turn, Tile tile, const Visit& visit) const {
    if (resets_ == nullptr || turn == steps_ || (reverse_ && turn == 0)) return;
    const int64_t later = reverse_ ? turn - 1 : turn;
    const int64_t boundary = row_of(later);
    const Range rows = tile.above(sequences_at(later)).rows;
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      if (resets_[stored_row(boundary + row)] != 0) visit(Tile{{row, 1}, tile.columns}, boundary);
    }
  }

 private:
  int64_t step_of(int64_t turn) const { return reverse_ ? steps_ - 1 - turn : turn; }
  int64_t start_of(int64_t step) const { return starts_.empty() ? step * batch_ : starts_[step]; }

  int64_t steps_;
  int64_t batch_;
  bool reverse_;
  bool batch_first_;
  const uint8_t* resets_;
  std::vector<int64_t> starts_;  // Of packed steps, and their end.
};

// A part of a step. It reads whole rows of what earlier parts wrote, and writes only its tile.
struct Phase {
  int64_t columns = 0;
  std::function<void(int64_t turn, Tile tile)> run;
};

enum class Order : uint8_t { kFirstToLast, kLastToFirst };

// Runs all of its callers' work with denormals flushed: vanishing gradients are full of them.
class Schedule {
 public:
  Schedule(const Problem& problem, const Context& context);

  int64_t window_rows() const { return window_steps_ * problem_.batch; }
  int64_t windows() const;
  Range turns_of(int64_t window) const;

  // `cost` is that of all tasks together, in multiply-adds.
  void for_each(int64_t tasks, double cost, const std::function<void(int64_t)>& body) const;

  // `depth` is the cost of an element.
  void for_each_tile(int64_t rows, int64_t columns, int64_t depth,
                     const std::function<void(Tile)>& body) const;

  // Runs the phases of each turn, on tiles of the sequences that take it.
  void run_steps(const Timeline& timeline, Range turns, Order order,
                 const std::vector<Phase>& phases) const;

 private:
  Problem problem_;
  const Context& context_;
  int64_t window_steps_;
};

// What moving an element costs, in multiply-adds.
inline constexpr int64_t kCopyCost = 16;

}  // namespace keel::rnn::cpu
