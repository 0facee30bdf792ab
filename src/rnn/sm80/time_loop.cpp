#include "rnn/sm80/time_loop.h"

#include <array>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"
#include "jit/modules.h"
#include "rnn/cuda/alignment.h"
#include "rnn/sm80/source.h"

namespace keel::rnn::sm80 {
namespace {

constexpr int kWordBytes = 4;  // Of a counter, and of a sum.

// Offsets in one allocation. Those that start out zero come first.
struct Scratch {
  Scratch(const Problem& problem, const Plan& plan) {
    const int64_t patch_bytes = int64_t{kPatchElements} * size_of(problem.dtype);
    const int64_t patches = plan.row_tiles * ceil_div(problem.hidden, kPatchSide);
    for (int i = 0; i < plan.phases; ++i) {
      arrivals.at(i) = all.reserve(int64_t{plan.schedule.row_items} * kArrivalsStride * kWordBytes);
    }
    if (plan.variant.pass == Pass::kBackward) {
      bias_sums = all.reserve(patches * kSavedGates * kPatchSide * kWordBytes);
    }
    carried = all.reserve(patches * kPatchElements * kWordBytes);
    for (int i = 0; i < plan.phases; ++i) {
      weights.at(i) = all.reserve(plan.packing.at(i).block_count * patch_bytes);
      operands.at(i) =
          all.reserve(2 * patch_bytes * plan.row_tiles * plan.schedule.phases[i].depth);
    }
  }

  int64_t zeroed_bytes() const { return carried; }

  Offsets all{runtime::kScratchAlignment};
  std::array<int64_t, 2> arrivals{};
  int64_t bias_sums = 0;
  int64_t carried = 0;
  std::array<int64_t, 2> weights{};
  std::array<int64_t, 2> operands{};
};

}  // namespace

TimeLoop::TimeLoop(const cuda::Call& call)
    : layer_(call.layer), problem_(call.problem), stream_(call.stream) {}

void TimeLoop::run(const cuda::ForwardTensors& tensors) {
  ForwardArguments arguments{tensors, {}, {}};
  prepare(Pass::kForward, arguments);
  launch(&arguments);
}

void TimeLoop::run(const cuda::BackwardTensors& tensors, void* input_bias_gradient,
                   void* hidden_bias_gradient) {
  BackwardArguments arguments{{tensors, {}, {}}, {}};
  float* sums = prepare(Pass::kBackward, arguments);
  const bool has_biases = input_bias_gradient != nullptr || hidden_bias_gradient != nullptr;
  arguments.bias_sums = has_biases ? sums : nullptr;
  launch(&arguments);
  if (!has_biases) return;

  const BiasArguments biases{.sums = sums,
                             .input_bias = input_bias_gradient,
                             .hidden_bias = hidden_bias_gradient,
                             .row_tiles = plan_.row_tiles,
                             .hidden = static_cast<int>(problem_.hidden),
                             .is_gru = problem_.cell == Cell::kGru};
  const int64_t columns = round_up(problem_.hidden, kPatchSide) * kSavedGates;
  jit::launch<bias_source>(plan_.variant, {static_cast<unsigned>(columns / kWarps), kThreads},
                           stream_, &biases);
}

template <class PassTensors>
float* TimeLoop::prepare(Pass pass, LoopArguments<PassTensors>& arguments) {
  const runtime::DeviceInfo& device = stream_.info();
  plan_ = plan_loop(problem_, pass, cuda::has_aligned_strips(arguments, problem_.dtype), device);

  const Scratch scratch(problem_, plan_);
  auto* memory = stream_.allocate<char>(scratch.all.end());
  arguments.schedule = plan_.schedule;
  arguments.carried = memory + scratch.carried;
  PackArguments pack{.jobs = {plan_.packing[0], plan_.packing[1]},
                     .zeros = reinterpret_cast<unsigned*>(memory),
                     .zero_count = scratch.zeroed_bytes() / kWordBytes};
  for (int i = 0; i < plan_.phases; ++i) {
    Phase& phase = arguments.schedule.phases[i];
    phase.weights = pack.jobs[i].blocks = memory + scratch.weights.at(i);
    phase.operands = memory + scratch.operands.at(i);
    phase.arrivals = reinterpret_cast<unsigned*>(memory + scratch.arrivals.at(i));
    pack.jobs[i].source = i == 0 ? layer_.hidden_weight.data : data_of(layer_.projection);
  }
  jit::launch<pack_source>(
      plan_.variant, {static_cast<unsigned>(2 * device.multiprocessors), kThreads}, stream_, &pack);
  return reinterpret_cast<float*>(memory + scratch.bias_sums);
}

void TimeLoop::launch(const void* arguments) const {
  jit::launch<loop_source>(plan_.variant,
                           {.blocks = plan_.blocks,
                            .threads = kThreads,
                            .shared_bytes = plan_.shared_bytes,
                            .cooperative = true},
                           stream_, arguments);
}

}  // namespace keel::rnn::sm80
