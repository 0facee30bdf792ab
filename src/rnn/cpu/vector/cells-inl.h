// The elementwise part of a step, and its derivative.
#if defined(KEEL_RNN_CELLS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_RNN_CELLS_INL_H
#undef KEEL_RNN_CELLS_INL_H
#else
#define KEEL_RNN_CELLS_INL_H
#endif

#include "rnn/cpu/kernels.h"
#include "rnn/cpu/vector/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::rnn::cpu::HWY_NAMESPACE {

// A vector of units of one sequence.
template <typename Real>
struct Units {
  const CellTile<Real>& tile;
  int64_t row;
  int64_t first;

  HWY_INLINE Real* in(MatrixOf<Real> matrix) const { return matrix.row(row) + first; }
  HWY_INLINE Real* slot(int index) const { return in(tile.gates) + index * tile.slot_stride; }
  HWY_INLINE Real* sum(int index) const { return in(tile.sums) + index * tile.slot_stride; }
};

// The backward pass computes these again, from the gates' sums.
template <typename Real>
struct LstmValues {
  VectorOf<Real> input, forget, candidate, output, old_cell, cell, squashed;

  HWY_INLINE explicit LstmValues(const Units<Real>& units)
      : input(sigmoid<Real>(load(units.sum(0)))),
        forget(sigmoid<Real>(load(units.sum(1)))),
        candidate(tanh<Real>(load(units.sum(2)))),
        output(sigmoid<Real>(load(units.sum(3)))),
        old_cell(load(units.in(units.tile.memory))),
        cell(hn::MulAdd(forget, old_cell, hn::Mul(input, candidate))),
        squashed(tanh<Real>(cell)) {}
};

template <typename Real>
struct GruValues {
  VectorOf<Real> reset, update, recalled, candidate, gap;

  HWY_INLINE explicit GruValues(const Units<Real>& units)
      : reset(sigmoid<Real>(load(units.sum(0)))),
        update(sigmoid<Real>(load(units.sum(1)))),
        recalled(load(units.sum(3))),
        candidate(tanh<Real>(hn::MulAdd(reset, recalled, load(units.sum(2))))),
        gap(hn::Sub(load(units.in(units.tile.memory)), candidate)) {}
};

// Zero where `sum` is not positive. A NaN passes, as in torch.
template <typename Real>
HWY_INLINE VectorOf<Real> rectified(VectorOf<Real> sum, VectorOf<Real> values) {
  return hn::IfThenZeroElse(hn::Le(sum, hn::Zero(kTagOf<Real>)), values);
}

template <typename Real>
void advance(Cell cell, const CellTile<Real>& shared_tile, const Real* bias) {
  const CellTile<Real> tile = shared_tile;  // Vector stores may alias anything but a local.
  const int slots = slots_of(cell);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t first = 0; first < tile.units; first += kLanesOf<Real>) {
      const Units<Real> units{tile, row, first};
#pragma GCC unroll 4
      for (int slot = 0; slot < slots; ++slot) {
        const auto offset = load(bias + slot * tile.slot_stride + first);
        store(hn::Add(load(units.slot(slot)), offset), units.slot(slot));
      }
      if (cell == Cell::kLstm) {
        const LstmValues<Real> lstm(units);
        store(lstm.cell, units.in(tile.memory));
        store(hn::Mul(lstm.output, lstm.squashed), units.in(tile.emitted));
      } else if (cell == Cell::kTanh) {
        store(tanh<Real>(load(units.sum(0))), units.in(tile.emitted));
      } else if (cell == Cell::kRelu) {
        const auto sum = load(units.sum(0));
        store(rectified<Real>(sum, sum), units.in(tile.emitted));
      } else {
        const GruValues<Real> gru(units);
        store(hn::MulAdd(gru.update, gru.gap, gru.candidate), units.in(tile.emitted));
      }
    }
  }
}

template <typename Real>
HWY_INLINE void differentiate_lstm(const Units<Real>& units, const Real* emitted_gradient,
                                   Real* cell_gradient) {
  const LstmValues<Real> lstm(units);
  const auto emitted = load(emitted_gradient);
  const auto cell = hn::MulAdd(hn::Mul(emitted, lstm.output), tanh_slope<Real>(lstm.squashed),
                               load(cell_gradient));
  store(hn::Mul(hn::Mul(cell, sigmoid_slope<Real>(lstm.input)), lstm.candidate), units.slot(0));
  store(hn::Mul(hn::Mul(cell, sigmoid_slope<Real>(lstm.forget)), lstm.old_cell), units.slot(1));
  store(hn::Mul(hn::Mul(cell, tanh_slope<Real>(lstm.candidate)), lstm.input), units.slot(2));
  store(hn::Mul(hn::Mul(emitted, sigmoid_slope<Real>(lstm.output)), lstm.squashed), units.slot(3));
  store(hn::Mul(cell, lstm.forget), cell_gradient);
  if (units.tile.emitted.data) {
    store(hn::Mul(lstm.output, lstm.squashed), units.in(units.tile.emitted));
  }
}

template <typename Real>
HWY_INLINE void differentiate_gru(const Units<Real>& units, Real* emitted_gradient) {
  const GruValues<Real> gru(units);
  const auto emitted = load(emitted_gradient);
  const auto renewed = hn::Sub(hn::Set(kTagOf<Real>, 1), gru.update);
  const auto sum = hn::Mul(hn::Mul(emitted, renewed), tanh_slope<Real>(gru.candidate));
  store(hn::Mul(hn::Mul(sum, sigmoid_slope<Real>(gru.reset)), gru.recalled), units.slot(0));
  store(hn::Mul(hn::Mul(emitted, sigmoid_slope<Real>(gru.update)), gru.gap), units.slot(1));
  store(sum, units.slot(2));
  store(hn::Mul(sum, gru.reset), units.slot(3));
  store(hn::Mul(emitted, gru.update), emitted_gradient);
}

template <typename Real>
HWY_INLINE void differentiate_plain(Cell cell, const Units<Real>& units,
                                    const Real* emitted_gradient) {
  const auto sum = load(units.sum(0));
  const auto emitted = load(emitted_gradient);
  store(cell == Cell::kRelu ? rectified<Real>(sum, emitted)
                            : hn::Mul(emitted, tanh_slope<Real>(tanh<Real>(sum))),
        units.slot(0));
}

template <typename Real>
void differentiate(Cell cell, const CellTile<Real>& shared_tile, MatrixOf<Real> emitted_gradient,
                   MatrixOf<Real> cell_gradient) {
  const CellTile<Real> tile = shared_tile;
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t first = 0; first < tile.units; first += kLanesOf<Real>) {
      const Units<Real> units{tile, row, first};
      if (cell == Cell::kLstm) {
        differentiate_lstm(units, units.in(emitted_gradient), units.in(cell_gradient));
      } else if (cell == Cell::kGru) {
        differentiate_gru(units, units.in(emitted_gradient));
      } else {
        differentiate_plain(cell, units, units.in(emitted_gradient));
      }
    }
  }
}

}  // namespace keel::rnn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
