// The loop for layers of up to 64 units. A thread block takes one sequence at a time through all
// its steps, with the weights in registers. The tensor cores would only add latency to so small a
// product, so it is exact, in float32.
//
// Operands go through two buffers of shared memory in turn, with one block barrier for each
// product.
#pragma once

#include "device/warp.cuh"
#include "rnn/cuda/kernels/backward.cuh"
#include "rnn/cuda/kernels/forward.cuh"
#include "rnn/cuda/narrow/arguments.h"

namespace keel::rnn::cuda::narrow {

// `Pass` is a Forward or a Backward, with strips of one unit.
template <class Pass, int kUnits>
class Loop {
  using PassArguments = Arguments<typename Pass::PassTensors>;

 public:
  KEEL_DEVICE static void run(const PassArguments& arguments) {
    Loop loop(arguments);
#pragma unroll 1
    for (i64 sequence = blockIdx.x; sequence < arguments.batch; sequence += gridDim.x) {
      loop.take(static_cast<int>(sequence));
    }
    if constexpr (!kIsForward) loop.write_biases();
  }

 private:
  static constexpr int kSplits = splits_for(kUnits);

  using Cell = Pass::Cell;
  using Place = Pass::Place;
  using Wide = Pass::Wide;
  using Four = Values<float, 4>;
  using Operands = float[Pass::kOperands][kTerms * kSplits];

  static constexpr bool kIsForward = Pass::kIsForward;
  static constexpr int kTurnsAhead = 8;  // Enough to hide the latency of device memory.

  KEEL_DEVICE static int unit() { return threadIdx.x / kSplits; }
  KEEL_DEVICE static int split() { return threadIdx.x % kSplits; }

  // The splits take four terms each in turn, so that they read different banks.
  KEEL_DEVICE static int term(int i) { return (i / 4 * kSplits + split()) * 4 + i % 4; }

  KEEL_DEVICE static Operands& buffer(u32 round) {
    __shared__ alignas(Four) Operands buffers[2];
    return buffers[round % 2];
  }

  KEEL_DEVICE explicit Loop(const PassArguments& arguments) : arguments_(arguments) {
    const auto* weights = static_cast<const Place::Element*>(arguments.weights);
#pragma unroll
    for (int i = 0; i < Cell::kGates * kTerms; ++i) {
      const int row = kIsForward ? unit() : term(i % kTerms);
      const int column = kIsForward ? term(i % kTerms) : unit();
      const auto* from = weights + ((i / kTerms * kUnits + row) * kUnits + column);
      weights_[i / kTerms][i % kTerms] =
          Place::Loaded::load(from, (row < kUnits) & (column < kUnits)).widened()[0];
    }
  }

  KEEL_DEVICE void take(int sequence) {
    const Place strip(arguments_, split() == 0 ? sequence : arguments_.batch, unit(), kUnits);
    const int turns =
        arguments_.lengths != nullptr ? arguments_.lengths[sequence] : arguments_.steps;
    const auto turn_at = [&](int done) { return kIsForward ? done : turns - 1 - done; };
    auto next = Pass::gather(arguments_, strip, turn_at(0));
    const auto publish = [&](const Wide(&operands)[Pass::kOperands]) {
#pragma unroll
      for (int i = 0; i < Pass::kOperands; ++i) {
        if (split() == 0) buffer(round_)[i][unit()] = operands[i][0];
      }
    };

    Pass pass(arguments_, strip);
    Wide products[Pass::kProducts]{};
    if constexpr (kIsForward) pass.start(publish);
#pragma unroll 1
    for (int done = 0; done < turns; ++done) {
      // A trip to L2 takes most of a turn.
      const auto inputs = next;
      Pass::prefetch(arguments_, strip, turn_at(done + kTurnsAhead));
      next = Pass::gather(arguments_, strip, turn_at(done + 1));
      if (kIsForward || done > 0) multiply(products);
      pass.advance(turn_at(done), inputs, products, publish);
      if constexpr (!kIsForward) {
#pragma unroll
        for (int slot = 0; slot < Cell::kSlots; ++slot) bias_sums_[slot] += pass.gradients[slot][0];
      }
    }
    if constexpr (!kIsForward) {
      multiply(products);
      pass.finish(products[0]);
    }
  }

  // Going forward, each gate is a product. Going backward, they are terms of one.
  KEEL_DEVICE void multiply(Wide (&products)[Pass::kProducts]) {
    __syncthreads();
    const Operands& operands = buffer(round_++);
    Four parts[Cell::kGates]{};  // Apart, so that no multiply-add waits for the one before.
#pragma unroll
    for (int first = 0; first < kTerms; first += 4) {
#pragma unroll
      for (int gate = 0; gate < Cell::kGates; ++gate) {
        const Four four =
            reinterpret_cast<const Four&>(operands[kIsForward ? 0 : gate][term(first)]);
#pragma unroll
        for (int i = 0; i < 4; ++i) parts[gate][i] += weights_[gate][first + i] * four[i];
      }
    }
#pragma unroll
    for (int gate = Pass::kProducts; gate < Cell::kGates; ++gate) parts[0] += parts[gate];
#pragma unroll
    for (int i = 0; i < Pass::kProducts; ++i) {
      const Four& four = parts[i];
      products[i][0] = sum_lanes<kSplits>((four[0] + four[1]) + (four[2] + four[3]));
    }
  }

  KEEL_DEVICE void write_biases() const {
    if (arguments_.bias_sums == nullptr || split() != 0 || unit() >= kUnits) return;
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots; ++slot) {
      arguments_.bias_sums[(blockIdx.x * Cell::kSlots + slot) * kUnits + unit()] = bias_sums_[slot];
    }
  }

  const PassArguments& arguments_;
  float weights_[Cell::kGates][kTerms];
  float bias_sums_[Cell::kSlots]{};
  u32 round_ = 0;
};

}  // namespace keel::rnn::cuda::narrow
