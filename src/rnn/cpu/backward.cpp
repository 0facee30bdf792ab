#include <cstring>
#include <vector>

#include "rnn/cpu/backend.h"
#include "rnn/cpu/kernels.h"
#include "rnn/cpu/pass.h"
#include "rnn/cpu/storage.h"
#include "rnn/cpu/weights.h"

namespace keel::rnn::cpu {
namespace {

// The gradient of a weight, summed over the windows. It does nothing if it is not wanted.
template <typename Real>
class WeightGradient {
 public:
  WeightGradient(const std::optional<TensorView>& target, int gates, const Schedule& schedule)
      : target_(target),
        schedule_(schedule),
        rows_(target_ ? target->sizes[0] : 0),
        gate_rows_(rows_ / gates),
        columns_(target_ ? target->sizes[1] : 0),
        is_in_place_(target_.is_real() && columns_ % kMaxLanes == 0 && schedule.windows() > 0),
        sums_(is_in_place_ ? 0 : rows_, columns_) {}

  // `outputs` are the gradients of what the gate's matrix made of `inputs`.
  void add(int gate, MatrixOf<Real> outputs, MatrixOf<Real> inputs, int64_t count,
           bool is_first) const {
    schedule_.for_each_tile(gate_rows_, columns_, count, [&](Tile tile) {
      const Tile part = tile.moved(gate * gate_rows_);
      best_kernels<Real>().multiply(
          {.left = transposed(outputs.from(0, tile.rows.first)),
           .right = inputs.from(0, tile.columns.first),
           .result = is_in_place_ ? target_.in_place(part) : sums_.at(part),
           .rows = tile.rows.count,
           .columns = tile.columns.count,
           .depth = count,
           .accumulate = !is_first});
    });
  }

  void write() {
    if (is_in_place_) return;
    if (schedule_.windows() == 0) sums_.clear();
    schedule_.for_each_tile(rows_, columns_, kCopyCost,
                            [&](Tile tile) { target_.write(sums_.at(tile), tile); });
  }

 private:
  Table<Real> target_;
  const Schedule& schedule_;
  int64_t rows_;
  int64_t gate_rows_;
  int64_t columns_;
  bool is_in_place_;  // Whether the target can hold the sums, as whole vectors.
  Scratch<Real> sums_;
};

void fill_with_zeros(const std::optional<TensorView>& tensor) {
  if (tensor && tensor->numel() > 0) {
    std::memset(tensor->data, 0, tensor->numel() * size_of(tensor->dtype));
  }
}

template <typename Real>
class BackwardPass : Pass {
 public:
  BackwardPass(const Layer& layer, const Trace& trace, const Upstream& upstream,
               const Gradients& gradients, const Context& context)
      : Pass(layer, context),
        upstream_(upstream),
        gradients_(gradients),
        trace_(layer, trace, timeline_) {}

  void run() {
    Table<Real>(upstream_.last.hidden).read(all_hidden(), hidden_gradient_.at(0));
    Table<Real>(upstream_.last.cell).read(all_cells(), cell_gradient_.at(0));
    fill_with_zeros(gradients_.reset_states.hidden);
    fill_with_zeros(gradients_.reset_states.cell);
    bias_gradient_.clear();

    std::vector<Phase> phases;
    if (problem_.projects) {
      phases.push_back({problem_.outputs, [&](int64_t turn, Tile t) { receive(turn, t); }});
    }
    phases.push_back({problem_.hidden, [&](int64_t turn, Tile t) { differentiate(turn, t); }});
    phases.push_back({problem_.outputs, [&](int64_t turn, Tile t) { pass_back(turn, t); }});
    for (int64_t window = schedule_.windows() - 1; window >= 0; --window) {
      const Range turns = schedule_.turns_of(window);
      window_ = timeline_.rows_of(turns);
      schedule_.run_steps(timeline_, turns, Order::kLastToFirst, phases);
      add_weight_gradients(/*is_first=*/window == schedule_.windows() - 1);
      if (gradients_.input_bias || gradients_.hidden_bias) add_bias_gradient();
      if (gradients_.input) write_input_gradient();
    }

    Table<Real>(gradients_.initial.hidden).write(hidden_gradient_.at(0), all_hidden());
    Table<Real>(gradients_.initial.cell).write(cell_gradient_.at(0), all_cells());
    input_weight_gradient_.write();
    hidden_weight_gradient_.write();
    projection_gradient_.write();
    write_bias_gradients();
  }

 private:
  int64_t projected_rows() const { return problem_.projects ? schedule_.window_rows() : 0; }
  int64_t window_row(int64_t turn) const { return timeline_.row_of(turn) - window_.first; }
  MatrixOf<Real> slot_at(int slot, int64_t row) const {
    return gates_.at(row, slot * slot_stride_);
  }

  Weights<Real> plain_weights(const std::optional<TensorView>& weight, int gates,
                              bool is_used = true) const {
    return {weight, gates, Use::kAsIs, is_used ? problem_.steps * problem_.batch : 0, schedule_};
  }

  // Completes the gradient of a turn's output, and finds the hidden state that entered the turn.
  void receive(int64_t turn, Tile tile) const {
    const MatrixOf<Real> total = problem_.projects
                                     ? output_gradients_.at(tile.moved(window_row(turn)))
                                     : emitted_gradient_.at(tile);
    hidden_gradients_.after_steps.read(tile.moved(timeline_.row_of(turn)), total);
    kernels_.add(hidden_gradient_.at(tile), tile.rows.count, tile.columns.count, total);
    trace_.hidden.read_entering(timeline_, turn, tile, entering_hidden_.at(window_row(turn)));
  }

  void differentiate(int64_t turn, Tile tile) const {
    const int64_t row = timeline_.row_of(turn);
    const Tile in_window = tile.moved(window_row(turn));
    CellTile<Real> cells{.rows = tile.rows.count,
                         .units = tile.columns.count,
                         .slot_stride = slot_stride_,
                         .sums = trace_.gates_are_in_place ? trace_.gates.in_place(tile.moved(row))
                                                           : gates_.at(in_window),
                         .gates = gates_.at(in_window),
                         .memory = is_lstm() ? cells_.at(tile) : entering_hidden_.at(in_window),
                         .emitted = {}};
    for (int slot = 0; slot < problem_.slots() && !trace_.gates_are_in_place; ++slot) {
      trace_.gates.read(tile.moved(row, slot * problem_.hidden),
                        cells.gates.from(0, slot * slot_stride_));
    }

    if (problem_.projects) {
      cells.emitted = unprojected_.at(in_window);
      projection_.multiply(output_gradients_.at(in_window.rows.first), 0, tile,
                           emitted_gradient_.at(tile), false);
    } else {
      receive(turn, tile);
    }
    if (!is_lstm()) {
      return kernels_.differentiate(problem_.cell, cells, emitted_gradient_.at(tile), {});
    }

    if (cell_gradients_.after_steps) {
      cell_gradients_.after_steps.read(tile.moved(row), cells_.at(tile));
      kernels_.add(cells_.at(tile), cells.rows, cells.units, cell_gradient_.at(tile));
    }
    trace_.cell.read_entering(timeline_, turn, tile, cells_.at(0));
    kernels_.differentiate(Cell::kLstm, cells, emitted_gradient_.at(tile), cell_gradient_.at(tile));
    divert_at_resets(cell_gradients_, cell_gradient_, turn, tile);
  }

  // From the gradients of a turn's gates to that of the hidden state before it.
  void pass_back(int64_t turn, Tile tile) const {
    const MatrixOf<Real> result = hidden_gradient_.at(tile);
    for (int gate = 0; gate < problem_.gates(); ++gate) {
      const int slot = hidden_slot(problem_.cell, gate);
      hidden_weights_.multiply(slot_at(slot, window_row(turn) + tile.rows.first), gate, tile,
                               result, /*accumulate=*/gate > 0);
    }
    if (problem_.cell == Cell::kGru) {
      kernels_.add(emitted_gradient_.at(tile), tile.rows.count, tile.columns.count, result);
    }
    divert_at_resets(hidden_gradients_, hidden_gradient_, turn, tile);
  }

  // At a boundary, the gradient goes to the reset state and not to the turn before.
  void divert_at_resets(const StateTables<Real>& tables, const Scratch<Real>& gradient,
                        int64_t turn, Tile tile) const {
    timeline_.for_each_reset(turn, tile, [&](Tile line, int64_t boundary) {
      tables.reset_states.write(gradient.at(line), line.moved(boundary));
      clear(gradient.at(line), line);
    });
  }

  void add_weight_gradients(bool is_first) const {
    if (gradients_.input_weight) {
      const Table<Real> input(layer_.input, timeline_);
      schedule_.for_each_tile(window_.count, problem_.inputs, kCopyCost, [&](Tile tile) {
        input.read(tile.moved(window_.first), inputs_.at(tile));
      });
    }
    for (int gate = 0; gate < problem_.gates(); ++gate) {
      input_weight_gradient_.add(gate, slot_at(gate, 0), inputs_.at(0), window_.count, is_first);
      hidden_weight_gradient_.add(gate, slot_at(hidden_slot(problem_.cell, gate), 0),
                                  entering_hidden_.at(0), window_.count, is_first);
    }
    projection_gradient_.add(0, output_gradients_.at(0), unprojected_.at(0), window_.count,
                             is_first);
  }

  void add_bias_gradient() const {
    static constexpr Real kOne = 1;
    schedule_.for_each_tile(1, problem_.hidden, problem_.slots() * window_.count, [&](Tile tile) {
      for (int slot = 0; slot < problem_.slots(); ++slot) {
        const Tile sums = tile.moved(0, slot * slot_stride_);
        kernels_.multiply({.left = {&kOne, 0, 0},
                           .right = gates_.at(sums),
                           .result = bias_gradient_.at(sums),
                           .rows = 1,
                           .columns = tile.columns.count,
                           .depth = window_.count,
                           .accumulate = true});
      }
    });
  }

  void write_bias_gradients() const {
    for (int gate = 0; gate < problem_.gates(); ++gate) {
      const Tile tile{{0, 1}, {gate * problem_.hidden, problem_.hidden}};
      const int slot = hidden_slot(problem_.cell, gate);
      Table<Real>(gradients_.input_bias).write(bias_gradient_.at(0, gate * slot_stride_), tile);
      Table<Real>(gradients_.hidden_bias).write(bias_gradient_.at(0, slot * slot_stride_), tile);
    }
  }

  void write_input_gradient() const {
    const Table<Real> target(gradients_.input, timeline_);
    const int64_t depth = problem_.gates() * problem_.hidden;
    schedule_.for_each_tile(window_.count, problem_.inputs, depth, [&](Tile tile) {
      for (int gate = 0; gate < problem_.gates(); ++gate) {
        input_weights_.multiply(slot_at(gate, tile.rows.first), gate, tile, inputs_.at(tile),
                                /*accumulate=*/gate > 0);
      }
      target.write(inputs_.at(tile), tile.moved(window_.first));
    });
  }

  const Upstream& upstream_;
  const Gradients& gradients_;
  const Kernels<Real>& kernels_ = best_kernels<Real>();
  const TraceTables<Real> trace_;

  const StateTables<Real> hidden_gradients_{{gradients_.initial.hidden},
                                            {upstream_.steps.hidden, timeline_},
                                            {gradients_.reset_states.hidden, timeline_}};
  const StateTables<Real> cell_gradients_{{gradients_.initial.cell},
                                          {upstream_.steps.cell, timeline_},
                                          {gradients_.reset_states.cell, timeline_}};

  const Weights<Real> input_weights_ =
      plain_weights(layer_.input_weight, problem_.gates(), gradients_.input.has_value());
  const Weights<Real> hidden_weights_ = plain_weights(layer_.hidden_weight, problem_.gates());
  const Weights<Real> projection_ = plain_weights(layer_.projection, 1);

  WeightGradient<Real> input_weight_gradient_{gradients_.input_weight, problem_.gates(), schedule_};
  WeightGradient<Real> hidden_weight_gradient_{gradients_.hidden_weight, problem_.gates(),
                                               schedule_};
  WeightGradient<Real> projection_gradient_{gradients_.projection, 1, schedule_};
  Scratch<Real> bias_gradient_{1, problem_.slots() * slot_stride_};

  // A row for each of the tensors' rows in `window_`. The first two end as their own gradients.
  Range window_;
  const Scratch<Real> inputs_{schedule_.window_rows(), problem_.inputs};
  const Scratch<Real> gates_{schedule_.window_rows(), problem_.slots() * slot_stride_};
  const Scratch<Real> entering_hidden_{schedule_.window_rows(), problem_.outputs};
  const Scratch<Real> unprojected_{projected_rows(), problem_.hidden};
  const Scratch<Real> output_gradients_{projected_rows(), problem_.outputs};

  // A row for each sequence. The first two carry the gradients from turn to turn.
  const Scratch<Real> hidden_gradient_{problem_.batch, problem_.outputs};
  const Scratch<Real> cell_gradient_{is_lstm() ? problem_.batch : 0, problem_.hidden};
  const Scratch<Real> emitted_gradient_{problem_.batch, problem_.hidden};
  const Scratch<Real> cells_{is_lstm() ? problem_.batch : 0, problem_.hidden};
};

}  // namespace

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context) {
  if (layer.input.dtype == DType::kFloat64) {
    BackwardPass<double>(layer, trace, upstream, gradients, context).run();
  } else {
    BackwardPass<float>(layer, trace, upstream, gradients, context).run();
  }
}

}  // namespace keel::rnn::cpu
