// The forward pass. Round n runs step n - 1, and "step -1" only hands on the initial state.
#pragma once

#include "rnn/sm80/kernels/cell.cuh"
#include "rnn/sm80/kernels/loop.cuh"

namespace keel::rnn::sm80 {

template <class Engine>
class Forward {
 public:
  KEEL_DEVICE static void run(const ForwardArguments& arguments) {
    const Engine loop(arguments, arguments.schedule, Engine::kGates);
    for (int step = -1; step < arguments.steps; ++step) {
      loop.template run<0>(step + 1, Gates{{arguments, step}});
      if constexpr (Engine::kProjects)
        loop.template run<1>(step + 1, Projection{{arguments, step}});
    }
  }

 private:
  using Place = Engine::Place;
  using Outlet = Engine::Outlet;
  using Unit = Cell<Engine::kLstm, Place>;

  struct Step {
    const ForwardArguments& arguments;
    int step;

    KEEL_DEVICE bool multiplies() const { return step >= 0; }
    KEEL_DEVICE int time() const { return time_of(arguments, step); }

    // Returns the part of the state that enters the next step.
    KEEL_DEVICE Patch hand_on(const Place& site, Part part, Patch& state,
                              const Boundary& next) const {
      if (step < 0) state = site.load(arguments.initial.*part);
      return site.cross(state, next, arguments.reset_states.*part);
    }

    KEEL_DEVICE void record(const Place& site, Part part, const Patch& state) const {
      if (step >= 0) site.store(state, arguments.states.*part, time());
      if (step + 1 == arguments.steps) site.store(state, arguments.last.*part);
    }
  };

  struct Gates : Step {
    using Step::arguments;
    using Step::step;

    static constexpr int kResults = Engine::kGates;

    struct Inputs {
      Place::Loaded input_share[kResults];
      Unit::Biases biases;
      Patch carried;
      Boundary next;
    };

    template <class AnySite>
    KEEL_DEVICE Inputs gather(const AnySite& site) const {
      Inputs inputs{.next = site.boundary_before(step + 1)};
      if (step < 0) return inputs;
#pragma unroll
      for (int gate = 0; gate < kResults; ++gate) {
        inputs.input_share[gate] = site.load(arguments.gates, this->time(), gate, kSavedGates);
      }
      inputs.biases = Unit::load_biases(site, arguments);
      inputs.carried = read_patch(arguments.carried, site.index());
      return inputs;
    }

    KEEL_DEVICE void finish(const Place& site, const Inputs& inputs,
                            const Patch (&products)[kResults], const Outlet& outlet) const {
      Unit unit{};
#pragma unroll
      for (int gate = 0; gate < kResults; ++gate) {
        unit.gates[gate] = inputs.input_share[gate];
        unit.gates[Unit::place_of_hidden_share(gate)] += products[gate];
      }
      unit.advance(inputs.biases, inputs.carried);
      Patch entering = unit.hidden;
      if constexpr (!Engine::kProjects) {
        entering = this->hand_on(site, kHidden, unit.hidden, inputs.next);
      }
      outlet.publish(site, {entering});

      if constexpr (!Engine::kProjects) this->record(site, kHidden, unit.hidden);
      if constexpr (Engine::kLstm) {
        entering = this->hand_on(site, kCell, unit.cell, inputs.next);
        this->record(site, kCell, unit.cell);
      }
      write_patch(arguments.carried, site.index(), entering);
      if (step >= 0) unit.save_gates(site, arguments, this->time());
    }
  };

  struct Projection : Step {
    static constexpr int kResults = 1;
    using Inputs = Boundary;

    template <class AnySite>
    KEEL_DEVICE Boundary gather(const AnySite& site) const {
      return site.boundary_before(this->step + 1);
    }

    KEEL_DEVICE void finish(const Place& site, const Boundary& next, const Patch (&product)[1],
                            const Outlet& outlet) const {
      Patch hidden = product[0];
      outlet.publish(site, {this->hand_on(site, kHidden, hidden, next)});
      this->record(site, kHidden, hidden);
    }
  };
};

}  // namespace keel::rnn::sm80
