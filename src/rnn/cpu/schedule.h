// The order of the steps, and how threads share the work.
#pragma once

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
};

// Tiles start at multiples of this column, and so at the start of a panel and of a cache line.
inline constexpr int64_t kTileColumns = 64;

// A turn is a step's place in the order that the layer takes them: in reverse, turn 0 is the last
// step. Tensors are seen as [T B, size], so a step is named by its first row.
class Timeline {
 public:
  explicit Timeline(const Layer& layer)
      : steps_(layer.input.sizes[0]),
        batch_(layer.input.sizes[1]),
        reverse_(layer.reverse),
        resets_(layer.resets ? static_cast<const uint8_t*>(layer.resets->data) : nullptr) {}

  int64_t row_of(int64_t turn) const { return (reverse_ ? steps_ - 1 - turn : turn) * batch_; }

  Range rows_of(Range turns) const {
    return {row_of(reverse_ ? turns.end() - 1 : turns.first), turns.count * batch_};
  }

  // Calls `visit(line, row)` for each row of `tile` whose sequence is reset on entering `turn`.
  // `line` is that part of the tile, and `row` is the boundary's first row in `reset_states`.
  template <typename Visit>
  void for_each_reset(int64_t turn, Tile tile, const Visit& visit) const {
    if (resets_ == nullptr || turn == steps_ || (reverse_ && turn == 0)) return;
    const int64_t boundary = row_of(reverse_ ? turn - 1 : turn);
    for (int64_t row = tile.rows.first; row < tile.rows.end(); ++row) {
      if (resets_[boundary + row] != 0) visit(Tile{{row, 1}, tile.columns}, boundary);
    }
  }

 private:
  int64_t steps_;
  int64_t batch_;
  bool reverse_;
  const uint8_t* resets_;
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

  // Runs the phases of each turn, on tiles of the batch.
  void run_steps(Range turns, Order order, const std::vector<Phase>& phases) const;

 private:
  Problem problem_;
  const Context& context_;
  int64_t window_steps_;
};

// What moving an element costs, in multiply-adds.
inline constexpr int64_t kCopyCost = 16;

}  // namespace keel::rnn::cpu
