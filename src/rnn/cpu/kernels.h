// The inner loops, compiled once for each instruction set. All else in this folder is portable.
// `Real` is the type of sums and of scratch memory: double for float64 tensors, and otherwise
// float.
#pragma once

#include <cstdint>

#include "base/cpu/matrix.h"
#include "keel/rnn.h"

namespace keel::rnn::cpu {

// The slots of a row of gates. An LSTM's are i, f, g and o. A GRU's are r, z, and then n's sums
// over the input and over the hidden state, which stay apart because r scales only the second.
constexpr int hidden_slot(Cell cell, int gate) {
  return cell == Cell::kGru && gate == 2 ? 3 : gate;
}

// One step of some units of some sequences.
template <typename Real>
struct CellTile {
  int64_t rows = 0;
  int64_t units = 0;
  int64_t slot_stride = 0;
  MatrixOf<Real> sums;  // Where the gates' sums are read. Going forward, that is `gates`.
  MatrixOf<Real> gates;
  MatrixOf<Real> memory;   // What enters the step: an LSTM's cell state, or a GRU's hidden state.
  MatrixOf<Real> emitted;  // The new hidden state, before any projection.
};

// Unless a comment says otherwise, a kernel rounds its columns up to whole vectors.
template <typename Real>
struct Kernels {
  // The right factor of `multiply` is read fastest in contiguous panels this wide.
  int64_t panel_columns;
  void (*multiply)(const ProductOf<Real>& product);

  // The same with `right` as [columns, depth], which is read no further than that.
  void (*multiply_by_rows)(const ProductOf<Real>& product);

  void (*add)(MatrixOf<Real> source, int64_t rows, int64_t columns, MatrixOf<Real> target);

  // Adds `bias`, a row of gates, to the gates, and writes `emitted` and an LSTM's `memory`.
  void (*advance)(Cell cell, const CellTile<Real>& tile, const Real* bias);

  // Replaces the gates by their gradients, and the gradient of the new memory by its share in the
  // old one's. That is `cell_gradient` for an LSTM, which also writes `emitted` if it has data, and
  // `emitted_gradient` for a GRU.
  void (*differentiate)(Cell cell, const CellTile<Real>& tile, MatrixOf<Real> emitted_gradient,
                        MatrixOf<Real> cell_gradient);

  // These three are exact about their columns.
  void (*transpose)(MatrixOf<Real> source, int64_t rows, int64_t columns, MatrixOf<Real> target);
  void (*read_rows)(const TensorRows& source, float scale, MatrixOf<float> target);
  void (*write_rows)(MatrixOf<float> source, float scale, const TensorRows& target);
};

// Those of the best instruction set that this processor has.
template <typename Real>
const Kernels<Real>& best_kernels();
template <>
const Kernels<float>& best_kernels();
template <>
const Kernels<double>& best_kernels();

}  // namespace keel::rnn::cpu
