#include <array>
#include <vector>

#include "rnn/cpu/backend.h"
#include "rnn/cpu/kernels.h"
#include "rnn/cpu/pass.h"
#include "rnn/cpu/storage.h"
#include "rnn/cpu/weights.h"

namespace keel::rnn::cpu {
namespace {

template <typename Real>
class ForwardPass : Pass {
 public:
  ForwardPass(const Layer& layer, const Trace& trace, const Context& context)
      : Pass(layer, context), trace_(layer, trace, timeline_) {}

  void run(const State& last) {
    trace_.hidden.read_entering(timeline_, 0, all_hidden(), entering(0).at(0));
    // In reverse, a packed sequence may start at any turn.
    const Tile late = all_hidden().below(timeline_.sequences_at(0));
    if (late.rows.count > 0) trace_.hidden.initial.read(late, entering(1).at(late));
    trace_.cell.read_entering(timeline_, 0, all_cells(), cells_.at(0));
    read_biases();

    std::vector<Phase> phases{{problem_.hidden, [&](int64_t turn, Tile t) { advance(turn, t); }}};
    if (problem_.projects) {
      phases.push_back({problem_.outputs, [&](int64_t turn, Tile t) { project(turn, t); }});
    }
    for (int64_t window = 0; window < schedule_.windows(); ++window) {
      const Range turns = schedule_.turns_of(window);
      window_ = timeline_.rows_of(turns);
      multiply_inputs();
      schedule_.run_steps(timeline_, turns, Order::kFirstToLast, phases);
    }

    write_last_hidden(last.hidden);
    Table<Real>(last.cell).write(cells_.at(0), all_cells());
  }

 private:
  const Scratch<Real>& entering(int64_t turn) const { return hidden_[turn % 2]; }

  // A sequence's state stays in the buffer that its last turn wrote.
  void write_last_hidden(const Table<Real>& last) const {
    int64_t done = 0;
    for (int64_t turns = problem_.steps; done < problem_.batch; --turns) {
      const int64_t reach = turns == 0 ? problem_.batch : timeline_.sequences_at(turns - 1);
      const Tile ending = all_hidden().above(reach).below(done);
      last.write(entering(turns).at(ending), ending);
      done = reach;
    }
  }

  // `tile` counts rows from the window's first.
  MatrixOf<Real> gates_at(Tile tile) const {
    return trace_.gates_are_in_place ? trace_.gates.in_place(tile.moved(window_.first))
                                     : gates_.at(tile);
  }

  Weights<Real> transposed_weights(const std::optional<TensorView>& weight, int gates) const {
    return {weight, gates, Use::kTransposed, problem_.steps * problem_.batch, schedule_};
  }

  void read_biases() {
    const Scratch<Real> part(1, problem_.hidden);
    bias_.clear();
    for (int gate = 0; gate < problem_.gates(); ++gate) {
      const Tile tile{{0, 1}, {gate * problem_.hidden, problem_.hidden}};
      const int slot = hidden_slot(problem_.cell, gate);
      Table<Real>(layer_.input_bias).read(tile, bias_.at(0, gate * slot_stride_));
      Table<Real>(layer_.hidden_bias).read(tile, part.at(0));
      kernels_.add(part.at(0), 1, problem_.hidden, bias_.at(0, slot * slot_stride_));
    }
  }

  void multiply_inputs() const {
    const Table<Real> input(layer_.input, timeline_);
    const bool reads_in_place = input.is_real();
    if (!reads_in_place) {
      schedule_.for_each_tile(window_.count, problem_.inputs, kCopyCost, [&](Tile tile) {
        input.read(tile.moved(window_.first), inputs_.at(tile));
      });
    }
    const MatrixOf<Real> inputs = reads_in_place ? input.in_place({window_, {}}) : inputs_.at(0);
    const int64_t depth = problem_.gates() * problem_.inputs;
    schedule_.for_each_tile(window_.count, problem_.hidden, depth, [&](Tile tile) {
      for (int gate = 0; gate < problem_.gates(); ++gate) {
        input_weights_.multiply(inputs.from(tile.rows.first, 0), gate, tile,
                                gates_at(tile.moved(0, gate * slot_stride_)), false);
      }
    });
  }

  void advance(int64_t turn, Tile tile) const {
    const int64_t row = timeline_.row_of(turn);
    const MatrixOf<Real> gates = gates_at(tile.moved(row - window_.first));
    for (int gate = 0; gate < problem_.gates(); ++gate) {
      const int slot = hidden_slot(problem_.cell, gate);
      hidden_weights_.multiply(entering(turn).at(tile.rows.first), gate, tile,
                               gates.from(0, slot * slot_stride_), /*accumulate=*/slot == gate);
    }
    kernels_.advance(problem_.cell,
                     {.rows = tile.rows.count,
                      .units = tile.columns.count,
                      .slot_stride = slot_stride_,
                      .sums = gates,
                      .gates = gates,
                      .memory = (is_lstm() ? cells_ : entering(turn)).at(tile),
                      .emitted = (problem_.projects ? unprojected_ : entering(turn + 1)).at(tile)},
                     bias_.at(0, tile.columns.first).data);

    for (int slot = 0; slot < problem_.slots() && !trace_.gates_are_in_place; ++slot) {
      trace_.gates.write(gates.from(0, slot * slot_stride_),
                         tile.moved(row, slot * problem_.hidden));
    }
    if (is_lstm()) hand_on(trace_.cell, cells_, turn, tile);
    if (!problem_.projects) hand_on(trace_.hidden, entering(turn + 1), turn, tile);
  }

  void project(int64_t turn, Tile tile) const {
    projection_.multiply(unprojected_.at(tile.rows.first), 0, tile, entering(turn + 1).at(tile),
                         false);
    hand_on(trace_.hidden, entering(turn + 1), turn, tile);
  }

  // Records the state after a turn, and makes it the one that enters the next.
  void hand_on(const StateTables<Real>& tables, const Scratch<Real>& state, int64_t turn,
               Tile tile) const {
    tables.after_steps.write(state.at(tile), tile.moved(timeline_.row_of(turn)));
    tables.apply_resets(timeline_, turn + 1, tile, state.at(0));
  }

  const Kernels<Real>& kernels_ = best_kernels<Real>();
  const TraceTables<Real> trace_;

  const Weights<Real> input_weights_ = transposed_weights(layer_.input_weight, problem_.gates());
  const Weights<Real> hidden_weights_ = transposed_weights(layer_.hidden_weight, problem_.gates());
  const Weights<Real> projection_ = transposed_weights(layer_.projection, 1);
  Scratch<Real> bias_{1, problem_.slots() * slot_stride_};

  Range window_;  // The tensors' rows that these two hold.
  const Scratch<Real> inputs_{schedule_.window_rows(), problem_.inputs};
  const Scratch<Real> gates_{schedule_.window_rows(), problem_.slots() * slot_stride_};

  // Two, since a tile writes its part of the next state while others still read this one.
  const std::array<Scratch<Real>, 2> hidden_{
      {{problem_.batch, problem_.outputs}, {problem_.batch, problem_.outputs}}};
  const Scratch<Real> cells_{is_lstm() ? problem_.batch : 0, problem_.hidden};
  const Scratch<Real> unprojected_{problem_.projects ? problem_.batch : 0, problem_.hidden};
};

}  // namespace

void forward(const Layer& layer, const Trace& trace, const State& last, const Context& context) {
  if (layer.input.dtype == DType::kFloat64) {
    ForwardPass<double>(layer, trace, context).run(last);
  } else {
    ForwardPass<float>(layer, trace, context).run(last);
  }
}

}  // namespace keel::rnn::cpu
