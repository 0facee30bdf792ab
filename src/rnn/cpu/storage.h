// Scratch matrices, and copies between them and the caller's tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "base/arithmetic.h"
#include "base/cpu/buffer.h"
#include "base/dtype.h"
#include "rnn/cpu/kernels.h"
#include "rnn/cpu/schedule.h"

namespace keel::rnn::cpu {

// No sum ever runs over the padding.
template <typename Real>
class Scratch : public MatrixBuffer<Real> {
 public:
  using MatrixBuffer<Real>::MatrixBuffer;
  using MatrixBuffer<Real>::at;

  MatrixOf<Real> at(Tile tile) const { return at(tile.rows.first, tile.columns.first); }
};

// Zeroes the columns from `first` on, padding included.
template <typename Real>
void clear(MatrixOf<Real> matrix, Tile tile, int64_t first = 0) {
  const int64_t count = round_up(tile.columns.count, kMaxLanes) - first;
  for (int64_t row = 0; row < tile.rows.count && count > 0; ++row) {
    std::fill_n(matrix.row(row) + first, count, 0);
  }
}

// A contiguous tensor as a matrix whose columns are its last dimension. One that is missing reads
// as zeros and ignores what is written.
template <typename Real>
class Table {
 public:
  Table(const std::optional<TensorView>& tensor)  // NOLINT(google-explicit-constructor)
      : data_(tensor && tensor->numel() > 0 ? static_cast<std::byte*>(tensor->data) : nullptr),
        dtype_(tensor ? tensor->dtype : DType::kFloat32),
        columns_(tensor ? tensor->sizes[tensor->rank - 1] : 0) {}

  // One with a row for each step of each sequence.
  Table(const std::optional<TensorView>& tensor, const Timeline& timeline) : Table(tensor) {
    if (!timeline.keeps_order()) order_ = &timeline;
  }

  explicit operator bool() const { return data_ != nullptr; }

  // Whether `in_place` may be called: the tensor needs no conversion and no reordering.
  bool is_real() const { return holds_reals() && order_ == nullptr; }
  MatrixOf<Real> in_place(Tile tile) const { return {static_cast<Real*>(start(tile)), columns_}; }

  // Also zeroes the target's padding.
  void read(Tile tile, MatrixOf<Real> target) const {
    clear(target, tile, data_ ? tile.columns.count : 0);
    for_each_run(tile, target, [&](Tile run, MatrixOf<Real> to) {
      if (holds_reals()) return copy(in_place(run), run, to);
      if constexpr (std::is_same_v<Real, float>) kernels_.read_rows(rows_of(run), 1, to);
    });
  }

  void write(MatrixOf<Real> source, Tile tile) const {
    for_each_run(tile, source, [&](Tile run, MatrixOf<Real> from) {
      if (holds_reals()) return copy(from, run, in_place(run));
      if constexpr (std::is_same_v<Real, float>) kernels_.write_rows(from, 1, rows_of(run));
    });
  }

 private:
  bool holds_reals() const { return data_ != nullptr && size_of(dtype_) == sizeof(Real); }

  // Calls `visit(run, part)` for rows that follow each other in the tensor, and those of `matrix`.
  void for_each_run(Tile tile, MatrixOf<Real> matrix, const auto& visit) const {
    if (data_ == nullptr || tile.rows.count == 0) return;
    if (order_ == nullptr) return visit(tile, matrix);
    for (int64_t i = 0; i < tile.rows.count; ++i) {
      visit({{order_->stored_row(tile.rows.first + i), 1}, tile.columns}, matrix.from(i, 0));
    }
  }

  static void copy(MatrixOf<Real> source, Tile tile, MatrixOf<Real> target) {
    for (int64_t row = 0; row < tile.rows.count; ++row) {
      std::copy_n(source.row(row), tile.columns.count, target.row(row));
    }
  }

  void* start(Tile tile) const {
    return data_ + (tile.rows.first * columns_ + tile.columns.first) * size_of(dtype_);
  }

  TensorRows rows_of(Tile tile) const {
    return {start(tile), dtype_, tile.rows.count, tile.columns.count, columns_, 1};
  }

  const Kernels<Real>& kernels_ = best_kernels<Real>();
  std::byte* data_;
  DType dtype_;
  int64_t columns_;
  const Timeline* order_ = nullptr;
};

// The hidden or the cell state, wherever the caller keeps it.
template <typename Real>
struct StateTables {
  Table<Real> initial;
  Table<Real> after_steps;
  Table<Real> reset_states;

  // Overwrites the rows of `state`, which is [B, size], that are reset on entering `turn`.
  void apply_resets(const Timeline& timeline, int64_t turn, Tile tile, MatrixOf<Real> state) const {
    timeline.for_each_reset(turn, tile, [&](Tile line, int64_t boundary) {
      reset_states.read(line.moved(boundary), state.from(line.rows.first, line.columns.first));
    });
  }

  // Fills a tile of `state` with what enters `turn`.
  void read_entering(const Timeline& timeline, int64_t turn, Tile tile,
                     MatrixOf<Real> state) const {
    const auto at = [&](Tile part) { return state.from(part.rows.first, part.columns.first); };
    const Tile going_on = tile.above(timeline.sequences_at(turn - 1));
    const Tile starting = tile.below(timeline.sequences_at(turn - 1));
    if (turn > 0) after_steps.read(going_on.moved(timeline.row_of(turn - 1)), at(going_on));
    initial.read(starting, at(starting));
    apply_resets(timeline, turn, tile, state);
  }
};

}  // namespace keel::rnn::cpu
