// Where a patch lies in the layer's tensors, and what resets do to it.
#pragma once

#include "device/arithmetic.cuh"
#include "device/memory.cuh"
#include "rnn/sm80/kernels/patch.cuh"

namespace keel::rnn::sm80 {

// Steps are numbered in the order in which the forward pass takes them.
KEEL_DEVICE int time_of(const Tensors& arguments, int step) {
  return arguments.reverse ? arguments.steps - 1 - step : step;
}

inline constexpr int kNoTime = -1;  // For a first or last state, which has a row for each sequence.

// A patch as it was loaded. Until it is converted, nothing waits for it to arrive.
// With `kAligned`, a row's four units are one access.
template <class Element, bool kAligned>
struct Stored {
  static constexpr bool kIsPacked = kAligned && sizeof(Element) == 2;
  static constexpr int kAccesses = kAligned ? 1 : 4;
  static constexpr int kAccessBytes = 4 / kAccesses * sizeof(Element);

  u32 words[2][kIsPacked ? 2 : 4];

  KEEL_DEVICE static Stored of(const Patch& patch) {
    Stored stored;
#pragma unroll
    for (int i = 0; i < 8; i += kIsPacked ? 2 : 1) {
      const float* value = &patch.values[i / 4][i % 4];
      if constexpr (kIsPacked) {
        stored.words[i / 4][i % 4 / 2] = Element::pack(value[0], value[1]);
      } else if constexpr (sizeof(Element) == 2) {
        stored.words[i / 4][i % 4] = round_to<Element>(*value).bits;
      } else {
        stored.words[i / 4][i % 4] = __float_as_uint(*value);
      }
    }
    return stored;
  }

  KEEL_DEVICE operator Patch() const {  // NOLINT(google-explicit-constructor)
    Patch patch;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 bits = kIsPacked ? words[i / 4][i % 4 / 2] >> (i % 2 * 16) : words[i / 4][i % 4];
      if constexpr (sizeof(Element) == 2) {
        patch.values[i / 4][i % 4] = static_cast<float>(Element{static_cast<u16>(bits)});
      } else {
        patch.values[i / 4][i % 4] = __uint_as_float(bits);
      }
    }
    return patch;
  }
};

// Nonzero for each of a thread's two rows that is meant.
struct Rows {
  u32 has[2];
};

// The resets on the way into a step.
struct Boundary {
  int time;
  Rows cuts;
};

// With `kPrefetches`, loads only warm the cache.
template <class Element, bool kAligned, bool kPrefetches = false>
class Site {
 public:
  using Loaded = Stored<Element, kAligned>;

  KEEL_DEVICE Site(const Tensors& arguments, int units, int row_tile, int unit_tile)
      : arguments_(arguments), units_(units), row_tile_(row_tile), unit_tile_(unit_tile) {}

  KEEL_DEVICE int row_tile() const { return row_tile_; }
  KEEL_DEVICE int unit_tile() const { return unit_tile_; }
  KEEL_DEVICE int index() const { return row_tile_ * ceil_div(units_, kPatchSide) + unit_tile_; }

  // From [time, batch, gates, units]. What lies outside, or in a missing tensor, is zero.
  KEEL_DEVICE Loaded load(const void* tensor, int time = kNoTime, int gate = 0,
                          int gates = 1) const {
    return load_rows(kBoth, tensor, time, gate, gates);
  }

  // From [gates, units], the same for every row.
  KEEL_DEVICE Loaded load_bias(const void* bias, int gate) const {
    Loaded loaded{};
    if constexpr (!kPrefetches) {
      read(bias != nullptr, loaded.words[0], bias, i64{gate} * units_ + unit());
    }
    return loaded;
  }

  KEEL_DEVICE static Patch spread(const Loaded& bias) {
    Patch patch = bias;
#pragma unroll
    for (int i = 0; i < 4; ++i) patch.values[1][i] = patch.values[0][i];
    return patch;
  }

  KEEL_DEVICE void store(const Patch& patch, void* tensor, int time = kNoTime, int gate = 0,
                         int gates = 1) const {
    store_rows(patch, kBoth, tensor, time, gate, gates);
  }

  // Zeros past the last unit, where weights of zero would not stop a NaN.
  KEEL_DEVICE Patch trimmed(Patch patch) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!has_unit(i % 4)) patch.values[i / 4][i % 4] = 0;
    }
    return patch;
  }

  KEEL_DEVICE Boundary boundary_before(int step) const {
    Boundary boundary{time_of(arguments_, step) + (arguments_.reverse ? 1 : 0), {}};
    const bool exists =
        arguments_.resets != nullptr && step < arguments_.steps && boundary.time < arguments_.steps;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      fetch<1>(exists && has_row(i), &boundary.cuts.has[i],
               arguments_.resets + row_at(i, boundary.time));
    return boundary;
  }

  // The state that enters a step, given the one that left the step before.
  KEEL_DEVICE Patch cross(const Patch& state, const Boundary& boundary,
                          const void* reset_states) const {
    Loaded fresh{};
    if (reset_states != nullptr)
      fresh = load_rows(boundary.cuts, reset_states, boundary.time, 0, 1);
    return choose(boundary.cuts, fresh, state);
  }

  // The derivative of `cross`.
  KEEL_DEVICE Patch cross_back(const Patch& gradient, const Boundary& boundary,
                               void* reset_states_gradient) const {
    if (reset_states_gradient != nullptr) {
      store_rows(gradient, boundary.cuts, reset_states_gradient, boundary.time, 0, 1);
    }
    return choose(boundary.cuts, {}, gradient);
  }

 private:
  static constexpr Rows kBoth{{1, 1}};

  KEEL_DEVICE int row(int which) const {
    return row_tile_ * kPatchSide + lane_index() / 4 + 8 * which;
  }
  KEEL_DEVICE int unit() const { return unit_tile_ * kPatchSide + lane_index() % 4 * 4; }
  KEEL_DEVICE bool has_row(int which) const { return row(which) < arguments_.batch; }
  KEEL_DEVICE bool has_unit(int i) const { return unit() + (kAligned ? 0 : i) < units_; }

  KEEL_DEVICE u32 row_at(int which, int time) const {
    return time == kNoTime ? row(which)
                           : static_cast<u32>(time) * arguments_.step_stride +
                                 static_cast<u32>(row(which)) * arguments_.sequence_stride;
  }

  // There are fewer than 2^31 rows in all, so one wide multiplication will do.
  KEEL_DEVICE i64 offset(int which, int time, int gate, int gates) const {
    return u64{row_at(which, time)} * static_cast<u32>(gates * units_) +
           static_cast<u32>(gate * units_ + unit());
  }

  KEEL_DEVICE static Patch choose(Rows rows, const Patch& there, Patch elsewhere) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (rows.has[i / 4] != 0) elsewhere.values[i / 4][i % 4] = there.values[i / 4][i % 4];
    }
    return elsewhere;
  }

  template <int kBytes>
  KEEL_DEVICE static void fetch(bool wanted, u32* words, const void* from) {
    if constexpr (kPrefetches) {
      prefetch_if(wanted, from);
    } else {
      load_if<kBytes>(wanted, words, from);
    }
  }

  KEEL_DEVICE void read(bool wanted, u32* words, const void* tensor, i64 first) const {
#pragma unroll
    for (int i = 0; i < (kPrefetches ? 1 : Loaded::kAccesses); ++i) {
      fetch<Loaded::kAccessBytes>(wanted && has_unit(i), words + i,
                                  static_cast<const Element*>(tensor) + first + i);
    }
  }

  KEEL_DEVICE Loaded load_rows(Rows rows, const void* tensor, int time, int gate, int gates) const {
    Loaded loaded{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      read(tensor != nullptr && rows.has[i] != 0 && has_row(i), loaded.words[i], tensor,
           offset(i, time, gate, gates));
    }
    return loaded;
  }

  KEEL_DEVICE void store_rows(const Patch& patch, Rows rows, void* tensor, int time, int gate,
                              int gates) const {
    const Loaded stored = Loaded::of(patch);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Element* first = static_cast<Element*>(tensor) + offset(i, time, gate, gates);
#pragma unroll
      for (int j = 0; j < Loaded::kAccesses; ++j) {
        store_if<Loaded::kAccessBytes>(
            tensor != nullptr && rows.has[i] != 0 && has_row(i) && has_unit(j), first + j,
            stored.words[i] + j);
      }
    }
  }

  const Tensors& arguments_;
  int units_;
  int row_tile_;
  int unit_tile_;
};

}  // namespace keel::rnn::sm80
