// A sequence of one step, as in a rollout: both products and the cell in a single launch, from the
// tensors as they are. A thread block takes 128 sequences and every gate of 32 units.
#pragma once

#include "rnn/sm80/kernels/cell.cuh"
#include "rnn/sm80/kernels/panels.cuh"

namespace keel::rnn::sm80 {

template <class Arithmetic, bool kLstm>
class SingleStep {
 public:
  KEEL_DEVICE static void run(const StepArguments& arguments) {
    SingleStep step(arguments);
    step.multiply();
#pragma unroll
    for (int row = 0; row < Product::kRowTiles; ++row) step.finish(row);
  }

 private:
  using Element = Arithmetic::Element;
  using Panel = LinePanel<Element>;
  using Product = PanelProduct<Arithmetic, Panel, Panel>;
  using Place = Site<Element, true>;
  using Unit = Cell<kLstm, Place>;

  KEEL_DEVICE explicit SingleStep(const StepArguments& arguments) : arguments_(arguments) {
    const int slices = ceil_div(arguments.hidden, kStepUnits);
    first_row_ = blockIdx.x / slices * kPanelLines;
    first_unit_ = blockIdx.x % slices * kStepUnits;
  }

  KEEL_DEVICE static const Element* row_of(const void* matrix, i64 row, int columns, bool exists) {
    return exists && matrix != nullptr ? static_cast<const Element*>(matrix) + row * columns
                                       : nullptr;
  }

  // A panel's lines run through each tile of units gate by gate, in the order that makes a Patch.
  KEEL_DEVICE const Element* weight_row(const void* weight, int terms, int line) const {
    const int gate = line / kPatchSide % kSavedGates;
    const int unit = first_unit_ + line / (kSavedGates * kPatchSide) * kPatchSide +
                     unit_of_weights(line / 8 % 2, line % 8);
    return row_of(weight, gate * arguments_.hidden + unit, terms,
                  gate < Unit::kGates && unit < arguments_.hidden);
  }

  KEEL_DEVICE void multiply() {
    __shared__ const Element* entering[kPanelLines];  // The hidden state of each sequence.
    if (const int row = first_row_ + threadIdx.x; threadIdx.x < kPanelLines) {
      const bool exists = row < arguments_.batch;
      const bool is_reset =
          exists && arguments_.resets != nullptr && !arguments_.reverse && arguments_.resets[row];
      entering[threadIdx.x] =
          row_of((is_reset ? arguments_.reset_states : arguments_.initial).hidden, row,
                 arguments_.hidden, exists);
    }

    const int input_panels = ceil_div(arguments_.inputs, Panel::kTerms);
    const auto fill = [&](Product::Stage& stage, int index) {
      const bool is_input = index < input_panels;
      const int terms = is_input ? arguments_.inputs : arguments_.hidden;
      const int first_term = (is_input ? index : index - input_panels) * Panel::kTerms;
      const void* weight = is_input ? arguments_.input_weight : arguments_.hidden_weight;
      const auto state_row = [&](int line) {
        const int row = first_row_ + line;
        return is_input ? row_of(arguments_.input, row, terms, row < arguments_.batch)
                        : entering[line];
      };
      stage.left.start_filling(state_row, first_term, terms);
      stage.right.start_filling([&](int line) { return weight_row(weight, terms, line); },
                                first_term, terms);
    };
    const auto use = [&](const Product::Stage& stage, int index) {
      if (!kLstm && index == input_panels) swap_shares();
      if (row_tile(0) * kPatchSide < arguments_.batch) product_.template add<Unit::kGates>(stage);
    };
    Product::stream(input_panels + ceil_div(arguments_.hidden, Panel::kTerms), fill, use);
    if (!kLstm) swap_shares();
  }

  // Keeps the two shares of a GRU's third gate apart.
  KEEL_DEVICE void swap_shares() {
#pragma unroll
    for (auto& gates : product_.sums) {
      const auto third = gates[2];
      gates[2] = gates[3];
      gates[3] = third;
    }
  }

  KEEL_DEVICE int row_tile(int row) const {
    return first_row_ / kPatchSide + product_.first_row_tile() + row;
  }

  KEEL_DEVICE void finish(int row) const {
    const Place site(arguments_, arguments_.hidden, row_tile(row),
                     first_unit_ / kPatchSide + product_.first_column_tile() / kSavedGates);
    constexpr Part kCarried = kLstm ? kCell : kHidden;
    const auto initial = site.load(arguments_.initial.*kCarried);
    const auto biases = Unit::load_biases(site, arguments_);
    Unit unit;
#pragma unroll
    for (int gate = 0; gate < kSavedGates; ++gate)
      unit.gates[gate] = product_.sums[row][gate].patch();
    unit.advance(biases,
                 site.cross(initial, site.boundary_before(0), arguments_.reset_states.*kCarried));

    site.store(unit.hidden, arguments_.states.hidden);
    site.store(unit.hidden, arguments_.last.hidden);
    if constexpr (kLstm) {
      site.store(unit.cell, arguments_.states.cell);
      site.store(unit.cell, arguments_.last.cell);
    }
    unit.save_gates(site, arguments_, 0);
  }

  const StepArguments& arguments_;
  int first_row_;
  int first_unit_;
  Product product_;
};

}  // namespace keel::rnn::sm80
