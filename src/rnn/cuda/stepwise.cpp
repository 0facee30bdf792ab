#include "rnn/cuda/stepwise.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "rnn/cuda/alignment.h"
#include "rnn/cuda/source.h"

namespace keel::rnn::cuda::stepwise {
namespace {

// Every launch reads the one buffer of products, and writes the one of operands.
template <class PassTensors>
class Turns {
 public:
  Turns(const Call& call, const PassTensors& tensors, Pass pass)
      : call_(call), arguments_{tensors, {}, {}, {}} {
    const Problem& problem = call.problem;
    const bool is_wide =
        problem.dtype != DType::kFloat64 && has_aligned_strips(tensors, problem.dtype);
    variant_ = {pass, problem.cell, problem.dtype, problem.projects, is_wide ? 4 : 1};

    const int64_t columns = std::max(problem.gates() * problem.hidden, problem.outputs);
    const int64_t bytes =
        round_up(checked_product({problem.batch, columns, size_of(problem.dtype)}),
                 runtime::kScratchAlignment);
    char* memory = call.stream.allocate<char>(2 * bytes + call.carried_bytes());
    arguments_.products = products_ = memory;
    arguments_.operands = memory + bytes;
    arguments_.turn.carried = memory + 2 * bytes;
  }

  void begin(int64_t turn) {
    arguments_.turn.number = static_cast<int>(turn);
    arguments_.turn.sequences = call_.sequences_at(turn);
  }

  // The forward pass multiplies by a weight's transpose.
  void multiply(const TensorView& weight) const {
    const bool transposed = variant_.pass == Pass::kForward;
    const int64_t terms = weight.sizes[transposed ? 1 : 0];
    const int64_t columns = weight.sizes[transposed ? 0 : 1];
    call_.multiply(products_, columns, {arguments_.turn.sequences, terms, columns},
                   {arguments_.operands, terms}, {weight.data, weight.sizes[1], transposed});
  }

  void run_cells() const { launch<cells_source>(call_.problem.hidden); }
  void run_outputs() const { launch<outputs_source>(call_.problem.outputs); }

 private:
  template <auto source_of>
  void launch(int64_t units) const {
    const int64_t strips = arguments_.turn.sequences * (units / variant_.width);
    jit::launch<source_of>(variant_,
                           {.blocks = static_cast<unsigned>(ceil_div(strips, kThreads)),
                            .threads = kThreads,
                            .starts_early = call_.stream.info().overlaps_kernels()},
                           call_.stream, &arguments_);
  }

  const Call& call_;
  StepwiseArguments<PassTensors> arguments_;
  StripVariant variant_;
  void* products_;
};

}  // namespace

void run(const Call& call, const ForwardTensors& tensors) {
  const Layer& layer = call.layer;
  Turns turns(call, tensors, Pass::kForward);
  for (int64_t turn = -1; turn < call.problem.steps; ++turn) {
    turns.begin(turn);
    if (turn >= 0) turns.multiply(layer.hidden_weight);
    turns.run_cells();
    if (!layer.projection) continue;
    if (turn >= 0) turns.multiply(*layer.projection);
    turns.run_outputs();
  }
}

void run(const Call& call, const BackwardTensors& tensors) {
  const Layer& layer = call.layer;
  const int64_t end = tensors.wants_start() ? -1 : 0;
  Turns turns(call, tensors, Pass::kBackward);
  for (int64_t turn = call.problem.steps - 1; turn >= end; --turn) {
    turns.begin(turn);
    if (layer.projection) {
      turns.run_outputs();
      if (turn >= 0) turns.multiply(*layer.projection);
    }
    turns.run_cells();
    if (turn > end) turns.multiply(layer.hidden_weight);
  }
}

}  // namespace keel::rnn::cuda::stepwise
