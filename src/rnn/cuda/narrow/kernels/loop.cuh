// The loop for layers of up to 64 units. A thread block takes one sequence at a time through all
// its steps, with the weights in registers. The tensor cores would only add latency to so small a
// product, so it is exact, in float32.
//
// More than half of a turn is addresses, loads and stores, which the next turn does not need. So
// where the GPU has room, two teams of threads take alternate turns, each with its own copy of the
// weights. A team waits at its own barrier, multiplies, runs the cell, writes the next operands and
// what is carried to shared memory, and arrives at the other team's barrier. It does the rest while
// the other takes its turn. Even and odd turns have a buffer each.
#pragma once

#include "device/barrier.cuh"
#include "device/warp.cuh"
#include "rnn/cuda/kernels/backward.cuh"
#include "rnn/cuda/kernels/forward.cuh"
#include "rnn/cuda/narrow/arguments.h"

namespace keel::rnn::cuda::narrow {

// `Pass` is a Forward or a Backward, with strips of one unit.
template <class Pass, int kUnits, int kTeams>
class Loop {
  using PassArguments = Arguments<typename Pass::PassTensors>;

 public:
  KEEL_DEVICE static void run(const PassArguments& arguments) {
    Loop loop(arguments);
#pragma unroll 1
    for (i64 sequence = blockIdx.x; sequence < arguments.batch; sequence += gridDim.x) {
      loop.take(static_cast<int>(sequence));
      __syncthreads();
    }
    if constexpr (!kIsForward) loop.write_biases();
  }

 private:
  static constexpr int kSplits = splits_for(kUnits);
  static constexpr int kTeamThreads = threads_for(kUnits);

  using Cell = Pass::Cell;
  using Place = Pass::Place;
  using Wide = Pass::Wide;
  using Four = Values<float, 4>;
  using Operands = Wide[Pass::kOperands];

  // What enters a turn.
  struct alignas(Four) Buffer {
    float operands[Pass::kOperands][kTerms * kSplits];
    float carried[kTerms * kSplits];
  };

  static constexpr bool kIsForward = Pass::kIsForward;
  static constexpr int kTurnsAhead = 8;  // Enough to hide the latency of device memory.

  KEEL_DEVICE static int team() { return kTeams == 1 ? 0 : threadIdx.x / kTeamThreads; }
  KEEL_DEVICE static int unit() { return threadIdx.x % kTeamThreads / kSplits; }
  KEEL_DEVICE static int split() { return threadIdx.x % kSplits; }

  // The splits take four terms each in turn, so that they read different banks.
  KEEL_DEVICE static int term(int i) { return (i / 4 * kSplits + split()) * 4 + i % 4; }

  // `done` is how many turns have gone before.
  KEEL_DEVICE static Buffer& buffer(u32 done) {
    __shared__ Buffer buffers[2];
    return buffers[done % 2];
  }

  KEEL_DEVICE static NamedBarrier barrier_of(int team) { return {1 + team, 2 * kTeamThreads}; }

  KEEL_DEVICE static void publish(int done, const Operands& operands) {
#pragma unroll
    for (int i = 0; i < Pass::kOperands; ++i) {
      if (split() == 0) buffer(done).operands[i][unit()] = operands[i][0];
    }
  }

  KEEL_DEVICE static void hand_over(int done, const Wide& carried) {
    if constexpr (kTeams > 1) {
      if (split() == 0) buffer(done).carried[unit()] = carried[0];
      barrier_of((team() + 1) % kTeams).arrive();
    }
  }

  KEEL_DEVICE static void take_over(int done, Wide& carried) {
    if constexpr (kTeams > 1) {
      barrier_of(team()).sync();
      carried[0] = buffer(done).carried[unit()];
    } else {
      __syncthreads();
    }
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
    int done = team();
    auto next = Pass::gather(arguments_, strip, turn_at(done));

    Pass pass(arguments_, strip);
    Wide products[Pass::kProducts]{};
    if (team() == kTeams - 1) {
      if constexpr (kIsForward) pass.start([](const Operands& first) { publish(0, first); });
      hand_over(0, pass.carried);
    }
#pragma unroll 1
    for (; done < turns; done += kTeams) {
      // A trip to L2 takes most of a turn.
      const auto inputs = next;
      Pass::prefetch(arguments_, strip, turn_at(done + kTurnsAhead));
      next = Pass::gather(arguments_, strip, turn_at(done + kTeams));
      take_over(done, pass.carried);
      if (kIsForward || done > 0) multiply(done, products);
      pass.advance(turn_at(done), inputs, products, [&](const Operands& operands) {
        publish(done + 1, operands);
        hand_over(done + 1, pass.carried);
      });
      if constexpr (!kIsForward) {
#pragma unroll
        for (int slot = 0; slot < Cell::kSlots; ++slot) bias_sums_[slot] += pass.gradients[slot][0];
      }
    }
    if (done > turns) return;
    take_over(done, pass.carried);
    if constexpr (!kIsForward) {
      multiply(done, products);
      pass.finish(products[0]);
    }
  }

  // Going forward, each gate is a product. Going backward, they are terms of one.
  KEEL_DEVICE void multiply(int done, Wide (&products)[Pass::kProducts]) const {
    const auto& operands = buffer(done).operands;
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
    const int part = blockIdx.x * kTeams + team();
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots; ++slot) {
      arguments_.bias_sums[(part * Cell::kSlots + slot) * kUnits + unit()] = bias_sums_[slot];
    }
  }

  const PassArguments& arguments_;
  float weights_[Cell::kGates][kTerms];
  float bias_sums_[Cell::kSlots]{};
};

}  // namespace keel::rnn::cuda::narrow
