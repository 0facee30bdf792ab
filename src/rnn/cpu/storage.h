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

  explicit operator bool() const { return data_ != nullptr; }

  // Whether `in_place` may be called: the tensor needs no conversion.
  bool is_real() const { return data_ != nullptr && size_of(dtype_) == sizeof(Real); }
  MatrixOf<Real> in_place(Tile tile) const { return {static_cast<Real*>(start(tile)), columns_}; }

  // Also zeroes the target's padding.
  void read(Tile tile, MatrixOf<Real> target) const {
    clear(target, tile, data_ ? tile.columns.count : 0);
    if (is_real()) return copy(in_place(tile), tile, target);
    if constexpr (std::is_same_v<Real, float>) {
      if (data_) kernels_.read_rows(rows_of(tile), 1, target);
    }
  }

  void write(MatrixOf<Real> source, Tile tile) const {
    if (is_real()) return copy(source, tile, in_place(tile));
    if constexpr (std::is_same_v<Real, float>) {
      if (data_) kernels_.write_rows(source, 1, rows_of(tile));
    }
  }

 private:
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
    const MatrixOf<Real> target = state.from(tile.rows.first, tile.columns.first);
    if (turn == 0) {
      initial.read(tile, target);
    } else {
      after_steps.read(tile.moved(timeline.row_of(turn - 1)), target);
    }
    apply_resets(timeline, turn, tile, state);
  }
};

}  // namespace keel::rnn::cpu
