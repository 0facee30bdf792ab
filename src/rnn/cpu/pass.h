// What the forward and the backward pass both know of a layer and its trace.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "keel/rnn.h"
#include "rnn/cpu/kernels.h"
#include "rnn/cpu/schedule.h"
#include "rnn/cpu/storage.h"
#include "rnn/problem.h"

namespace keel::rnn::cpu {

class Pass {
 protected:
  Pass(const Layer& layer, const Context& context) : layer_(layer), schedule_(problem_, context) {}

  bool is_lstm() const { return problem_.cell == Cell::kLstm; }
  Tile all_hidden() const { return {{0, problem_.batch}, {0, problem_.outputs}}; }
  Tile all_cells() const { return {{0, problem_.batch}, {0, is_lstm() ? problem_.hidden : 0}}; }

  const Layer& layer_;
  const Problem problem_ = problem_of(layer_);
  const Timeline timeline_{layer_, problem_};
  const Schedule schedule_;
  const int64_t slot_stride_ = round_up(problem_.hidden, kMaxLanes);
};

template <typename Real>
struct TraceTables {
  TraceTables(const Layer& layer, const Trace& trace, const Timeline& timeline)
      : hidden{{layer.initial.hidden},
               {trace.output, timeline},
               {layer.reset_states.hidden, timeline}},
        cell{{layer.initial.cell}, {trace.cells, timeline}, {layer.reset_states.cell, timeline}},
        gates(trace.gates),
        gates_are_in_place(gates.is_real() && problem_of(layer).hidden % kMaxLanes == 0) {}

  StateTables<Real> hidden;
  StateTables<Real> cell;
  Table<Real> gates;        // Step after step, whatever the order of the others.
  bool gates_are_in_place;  // Whether the kernels can work on them there, as whole vectors.
};

}  // namespace keel::rnn::cpu
