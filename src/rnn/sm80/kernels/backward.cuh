// The backward pass through time. Rounds run the steps from last to first, and "step -1" only
// delivers the initial state's gradient. The weights' gradients are large products afterwards, for
// which this writes the operands.
#pragma once

#include "rnn/sm80/kernels/loop.cuh"

namespace keel::rnn::sm80 {

template <class Engine>
class Backward {
 public:
  KEEL_DEVICE static void run(const BackwardArguments& arguments) {
    const Engine loop(arguments, arguments.schedule, 1);
    for (int round = 0; round < arguments.steps + (arguments.wants_start() ? 1 : 0); ++round) {
      const Step step{arguments, arguments.steps - 1 - round};
      if constexpr (Engine::kProjects) {
        loop.template run<0>(round, Projection{step});
        loop.template run<1>(round, Gates{step});
      } else {
        loop.template run<0>(round, Gates{step});
      }
    }
  }

 private:
  using Place = Engine::Place;
  using Outlet = Engine::Outlet;
  using Loaded = Place::Loaded;

  struct Boundaries {
    Boundary before;
    Boundary after;
  };

  // What is known about one part of the state before the product is.
  struct PartInputs {
    Loaded previous;  // The state after the step before.
    Loaded upstream;
  };

  struct Step {
    static constexpr int kResults = 1;

    const BackwardArguments& arguments;
    int step;

    KEEL_DEVICE bool is_last() const { return step + 1 == arguments.steps; }
    KEEL_DEVICE int time() const { return time_of(arguments, step); }

    template <class AnySite>
    KEEL_DEVICE Boundaries boundaries(const AnySite& site) const {
      return {site.boundary_before(max(step, 0)), site.boundary_before(step + 1)};
    }

    template <class AnySite>
    KEEL_DEVICE PartInputs gather_part(const AnySite& site, Part part) const {
      if (step < 0) return {};
      return {site.load((step == 0 ? arguments.initial : arguments.states).*part,
                        step == 0 ? kNoTime : time_of(arguments, step - 1)),
              site.load(arguments.states_gradient.*part, time())};
    }

    // The gradient of the state after this step, given that of the state that entered the next.
    KEEL_DEVICE Patch gradient_of(const Place& site, Part part, const PartInputs& inputs,
                                  const Boundaries& boundaries, const Patch& from_next) const {
      Patch flowing =
          site.cross_back(from_next, boundaries.after, arguments.reset_states_gradient.*part);
      if (is_last()) flowing = site.load(arguments.last_gradient.*part);
      if (step < 0) site.store(flowing, arguments.initial_gradient.*part);
      return flowing + inputs.upstream;
    }

    KEEL_DEVICE Patch entering(const Place& site, Part part, const PartInputs& inputs,
                               const Boundaries& boundaries) const {
      return site.cross(inputs.previous, boundaries.before, arguments.reset_states.*part);
    }

    KEEL_DEVICE void save(const Place& site, const Patch& patch, void* tensor) const {
      site.store(patch, tensor, time());
    }
  };

  struct Projection : Step {
    struct Inputs {
      PartInputs hidden;
      Boundaries boundaries;
    };

    KEEL_DEVICE bool multiplies() const { return !this->is_last(); }

    template <class AnySite>
    KEEL_DEVICE Inputs gather(const AnySite& site) const {
      return {this->gather_part(site, kHidden), this->boundaries(site)};
    }

    KEEL_DEVICE void finish(const Place& site, const Inputs& inputs, const Patch (&product)[1],
                            const Outlet& outlet) const {
      const Patch gradient =
          this->gradient_of(site, kHidden, inputs.hidden, inputs.boundaries, product[0]);
      outlet.publish(site, {gradient});  // The gates' phase waits for it in every round.
      if (this->step < 0) return;
      this->save(site, gradient, this->arguments.projected_gradient);
      this->save(site, this->entering(site, kHidden, inputs.hidden, inputs.boundaries),
                 this->arguments.entering_hidden);
    }
  };

  struct Gates : Step {
    using Step::arguments;
    using Step::step;

    struct Inputs {
      Loaded gates[kSavedGates];
      Patch carried;  // The gradient that went round the product: an LSTM's cell's, or a GRU's.
      Loaded cell_after;
      PartInputs hidden;
      PartInputs cell;
      Boundaries boundaries;
    };

    KEEL_DEVICE bool multiplies() const { return Engine::kProjects ? step >= 0 : !this->is_last(); }

    template <class AnySite>
    KEEL_DEVICE Inputs gather(const AnySite& site) const {
      Inputs inputs{.boundaries = this->boundaries(site)};
      if (!this->is_last()) inputs.carried = read_patch(arguments.carried, site.index());
      if (step < 0) return inputs;
#pragma unroll
      for (int gate = 0; gate < kSavedGates; ++gate) {
        inputs.gates[gate] = site.load(arguments.gates, this->time(), gate, kSavedGates);
      }
      if constexpr (!Engine::kProjects) inputs.hidden = this->gather_part(site, kHidden);
      if constexpr (Engine::kLstm) {
        inputs.cell = this->gather_part(site, kCell);
        inputs.cell_after = site.load(arguments.states.cell, this->time());
      }
      return inputs;
    }

    KEEL_DEVICE void finish(const Place& site, const Inputs& inputs, const Patch (&product)[1],
                            const Outlet& outlet) const {
      if constexpr (Engine::kLstm) {
        finish_lstm(site, inputs, product[0], outlet);
      } else {
        finish_gru(site, inputs, product[0], outlet);
      }
    }

    KEEL_DEVICE void finish_lstm(const Place& site, const Inputs& inputs, const Patch& product,
                                 const Outlet& outlet) const {
      const Boundaries& boundaries = inputs.boundaries;
      const Patch d_hidden =
          Engine::kProjects ? product
                            : this->gradient_of(site, kHidden, inputs.hidden, boundaries, product);
      Patch d_cell = this->gradient_of(site, kCell, inputs.cell, boundaries, inputs.carried);
      if (step < 0) return;

      const auto& [input, forget, candidate, output] = inputs.gates;
      const Patch squashed = tanh(inputs.cell_after);
      d_cell += d_hidden * output * tanh_slope(squashed);
      const Patch cell = this->entering(site, kCell, inputs.cell, boundaries);
      emit(site, outlet, d_cell * forget,
           {d_cell * candidate * sigmoid_slope(input), d_cell * cell * sigmoid_slope(forget),
            d_cell * input * tanh_slope(candidate), d_hidden * squashed * sigmoid_slope(output)});
      if constexpr (Engine::kProjects) {
        this->save(site, output * squashed, arguments.unprojected);
      } else {
        this->save(site, this->entering(site, kHidden, inputs.hidden, boundaries),
                   arguments.entering_hidden);
      }
    }

    KEEL_DEVICE void finish_gru(const Place& site, const Inputs& inputs, const Patch& product,
                                const Outlet& outlet) const {
      const Patch d_hidden = this->gradient_of(site, kHidden, inputs.hidden, inputs.boundaries,
                                               product + inputs.carried);
      if (step < 0) return;

      const auto& [reset, update, candidate, recurrent] = inputs.gates;
      const Patch hidden = this->entering(site, kHidden, inputs.hidden, inputs.boundaries);
      const Patch d_candidate = d_hidden * (1 - update) * tanh_slope(candidate);
      emit(site, outlet, d_hidden * update,
           {d_candidate * recurrent * sigmoid_slope(reset),
            d_hidden * (hidden - candidate) * sigmoid_slope(update), d_candidate,
            d_candidate * reset});
      this->save(site, hidden, arguments.entering_hidden);
    }

    KEEL_DEVICE void emit(const Place& site, const Outlet& outlet, const Patch& carried,
                          const Patch (&gradients)[kSavedGates]) const {
      if constexpr (Engine::kLstm) {
        outlet.publish(site, gradients);
      } else {
        outlet.publish(site, {gradients[0], gradients[1], gradients[3]});
      }
      write_patch(arguments.carried, site.index(), carried);
#pragma unroll
      for (int gate = 0; gate < kSavedGates; ++gate) {
        site.store(gradients[gate], arguments.gates_gradient, this->time(), gate, kSavedGates);
      }
      if (arguments.bias_sums != nullptr) {
        add_columns(gradients, arguments.bias_sums + i64{site.index()} * kSavedGates * kPatchSide);
      }
    }

    // Sums 64 columns over the patch's rows. At each exchange a lane hands its partner half of what
    // it holds, so it ends with two columns. Only this thread adds to those, so the order is fixed.
    KEEL_DEVICE static void add_columns(const Patch (&gradients)[kSavedGates], float* sums) {
      float held[4 * kSavedGates];
#pragma unroll
      for (int i = 0; i < 4 * kSavedGates; ++i) {
        held[i] = gradients[i / 4].values[0][i % 4] + gradients[i / 4].values[1][i % 4];
      }
      const int lane = lane_index();
#pragma unroll
      for (int round = 0; round < 3; ++round) {
        const int half = 8 >> round;
        const bool is_upper = (lane & 2 * half) != 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (i >= half) break;
          const float lower = held[i];
          const float upper = held[half + i];
          held[i] = (is_upper ? upper : lower) +
                    __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, 2 * half);
        }
      }
      add_pair(sums + lane / 8 * kPatchSide + lane % 4 * 4 + lane / 4 % 2 * 2, held[0], held[1]);
    }
  };
};

}  // namespace keel::rnn::sm80
