// A block takes a group of sequences through time, a tile at a time from the end. For each tile:
//
// 1. All threads read the inputs, and leave each step's terms in shared memory.
// 2. One thread for each sequence runs the recursion there, in order, and leaves the results.
// 3. All threads write those.
//
// A barrier follows each. In 1 and 3 neighbouring threads touch neighbouring memory, whether that
// is the next step or the next sequence. The recursion is never split, so every layout rounds
// alike.
#pragma once

#include "device/basics.cuh"
#include "rnn/advantages/arguments.h"

namespace keel::rnn::advantages::cuda {

using device::i64;

template <class Stored, class Real, bool kIsVtrace>
class Scanner {
 public:
  KEEL_DEVICE static void run(const BlockArguments& arguments) {
    __shared__ Terms terms;
    Scanner scanner(arguments, terms);
    const i64 last_tile = (arguments.scan.steps - 1) & -i64{arguments.tile_steps};
    for (i64 first = last_tile; first >= 0; first -= arguments.tile_steps) {
      const auto steps =
          static_cast<int>(min(arguments.scan.steps - first, i64{arguments.tile_steps}));
      scanner.read_terms(first, steps);
      __syncthreads();
      scanner.recur(steps);
      __syncthreads();
      scanner.write_results(first, steps);
      __syncthreads();
    }
  }

 private:
  // A sequence's steps are an odd distance from the next one's, which avoids bank conflicts.
  static constexpr int kSlots = kTileArea + kMostTileLanes;
  static constexpr int kTurns = kTileArea / kBlockThreads;

  // NOLINTBEGIN(*-avoid-c-arrays)
  struct Terms {
    Real error[kSlots];  // Becomes the advantage.
    Real value[kSlots];  // Becomes the target.
    Real decay[kSlots];
    Real own_part[kIsVtrace ? kSlots : 1];  // Of V-trace's advantage, beside the next target's.
    Real next_weight[kIsVtrace ? kSlots : 1];
  };
  // NOLINTEND(*-avoid-c-arrays)
  static_assert(sizeof(Terms) <= 48 * 1024);

  struct Place {
    int lane;
    int step;
  };

  KEEL_DEVICE Scanner(const BlockArguments& arguments, Terms& terms)
      : arguments_(arguments), scan_(arguments.scan), terms_(terms) {
    const auto outer_count = static_cast<unsigned>(scan_.outer_count);
    const i64 first_lane = i64{blockIdx.x / outer_count} * arguments.tile_lanes;
    lanes_ = static_cast<int>(min(scan_.lanes - first_lane, i64{arguments.tile_lanes}));
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      offsets_[role] = scan_.outer_offset(role, blockIdx.x % outer_count) +
                       first_lane * scan_.operands[role].lane_stride;
    }
  }

  KEEL_DEVICE Place place_of(int turn, bool along_time) const {
    const int index = turn * kBlockThreads + static_cast<int>(threadIdx.x);
    const int width = along_time ? arguments_.tile_steps : arguments_.tile_lanes;
    return along_time ? Place{index / width, index % width} : Place{index % width, index / width};
  }

  KEEL_DEVICE int slot_of(Place place) const {
    return place.lane * (arguments_.tile_steps + 1) + place.step;
  }

  template <class T>
  KEEL_DEVICE T& element(Role role, int lane, i64 step) const {
    const Operand& operand = scan_.operands[role];
    return static_cast<T*>(
        operand.data)[offsets_[role] + lane * operand.lane_stride + step * operand.step_stride];
  }

  // Keeps a NaN.
  KEEL_DEVICE static Real at_most(Real x, Real limit) { return x > limit ? limit : x; }

  // A weight of zero drops even a NaN.
  KEEL_DEVICE static Real plus_weighted(Real sum, Real weight, Real term) {
    return weight == 0 ? sum : weight * term + sum;
  }

  KEEL_DEVICE void read_terms(i64 first, int steps) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      // Threads past the edge read the edge again. With no branch, all loads are in flight at once.
      const Place place = place_of(turn, arguments_.reads_along_time);
      const int lane = min(place.lane, lanes_ - 1);
      const i64 step = first + min(place.step, steps - 1);
      const auto read = [&](Role role) {
        return static_cast<Real>(element<Stored>(role, lane, step));
      };
      const bool terminated = element<device::u8>(kTerminated, lane, step) != 0;
      const bool done =
          element<device::u8>(kDone, lane, step) != 0 || terminated || step == scan_.steps - 1;
      const Real discount = terminated ? 0 : gamma_;
      const Real value = read(kValue);
      const Real gain = read(kReward) - value;
      Real error = plus_weighted(gain, discount, read(kNextValue));
      Real decay = gamma_lambda_;

      const int slot = slot_of(place);
      if constexpr (kIsVtrace) {
        const Real ratio = exp(read(kLogPi) - read(kLogMu));
        const Real rho = at_most(ratio, rho_limit_);
        error *= rho;
        decay = gamma_ * at_most(ratio, c_limit_);
        terms_.own_part[slot] = done ? error : rho * gain;
        terms_.next_weight[slot] = done ? 0 : rho * discount;
      }
      terms_.error[slot] = error;
      terms_.value[slot] = value;
      terms_.decay[slot] = done ? 0 : decay;
    }
  }

  KEEL_DEVICE void recur(int steps) {
    const auto lane = static_cast<int>(threadIdx.x);
    if (lane >= lanes_) return;
#pragma unroll 8
    for (int step = steps - 1; step >= 0; --step) {
      const int slot = slot_of({lane, step});
      excess_ = plus_weighted(terms_.error[slot], terms_.decay[slot], excess_);
      if constexpr (kIsVtrace) {
        terms_.error[slot] =
            plus_weighted(terms_.own_part[slot], terms_.next_weight[slot], target_);
      } else {
        terms_.error[slot] = excess_;
      }
      target_ = terms_.value[slot] + excess_;
      terms_.value[slot] = target_;
    }
  }

  KEEL_DEVICE void write_results(i64 first, int steps) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Place place = place_of(turn, arguments_.writes_along_time);
      if (place.lane >= lanes_ || place.step >= steps) continue;
      const int slot = slot_of(place);
      element<Stored>(kAdvantage, place.lane, first + place.step) = Stored(terms_.error[slot]);
      element<Stored>(kTarget, place.lane, first + place.step) = Stored(terms_.value[slot]);
    }
  }

  const BlockArguments& arguments_;
  const Scan& scan_;
  Terms& terms_;
  const Real gamma_ = scan_.gamma.read();
  const Real gamma_lambda_ = scan_.gamma.read() * scan_.lambda.read();
  const Real c_limit_ = scan_.lambda.read();
  const Real rho_limit_ = scan_.rho_limit.read();
  i64 offsets_[kRoles];  // NOLINT(*-avoid-c-arrays)
  int lanes_;
  Real excess_ = 0;  // Both of the step after, in the thread that runs the sequence.
  Real target_ = 0;
};

}  // namespace keel::rnn::advantages::cuda
