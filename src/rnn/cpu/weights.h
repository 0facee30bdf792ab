// A weight as the right factor of products, one for each gate.
#pragma once

#include <cstdint>
#include <optional>

#include "base/cpu/buffer.h"
#include "rnn/cpu/kernels.h"
#include "rnn/cpu/schedule.h"
#include "rnn/cpu/storage.h"

namespace keel::rnn::cpu {

enum class Use : uint8_t { kAsIs, kTransposed };

template <typename Real>
class Weights {
 public:
  // `weight` is `gates` matrices, one above the other. Each will meet `left_rows` rows in all.
  Weights(const std::optional<TensorView>& weight, int gates, Use use, int64_t left_rows,
          const Schedule& schedule);

  // Computes a tile of `left` times a gate's factor. `left` starts at the tile's first row, and
  // `result` at its corner.
  void multiply(MatrixOf<Real> left, int gate, Tile tile, MatrixOf<Real> result,
                bool accumulate) const;

 private:
  MatrixOf<Real> panel(int gate, int64_t column) const;
  void pack(int gate, Range rows) const;
  void pack_transposed(int gate, Range columns) const;

  const Kernels<Real>& kernels_ = best_kernels<Real>();
  Table<Real> source_;
  int64_t depth_ = 0;
  int64_t columns_ = 0;
  std::optional<Buffer<Real>> panels_;  // [gate, panel, depth, panel_columns], if packed.
};

}  // namespace keel::rnn::cpu
