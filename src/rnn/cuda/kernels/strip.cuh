// A strip is a few neighbouring units of one sequence, which one thread takes through a step. This
// is where a strip lies in the layer's tensors, and what resets do to it.
#pragma once

#include "device/arithmetic.cuh"
#include "device/memory.cuh"
#include "rnn/cuda/arguments.h"

namespace keel::rnn::cuda {

using namespace device;

template <class Element>
struct SumType {
  using Type = float;
};

template <>
struct SumType<double> {
  using Type = double;
};

template <class Real, int kWidth>
struct alignas(sizeof(Real) * kWidth) Values {
  Real values[kWidth];

  KEEL_DEVICE Real& operator[](int i) { return values[i]; }
  KEEL_DEVICE Real operator[](int i) const { return values[i]; }

  KEEL_DEVICE void operator+=(const Values& other) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] += other[i];
  }
};

// Elements as they lie in memory. Until one is read, nothing waits for them to arrive. With
// `kAligned`, they are one access, and all exist if any does.
template <class Element, int kWidth, bool kAligned>
class Stored {
 public:
  using Real = SumType<Element>::Type;
  using Wide = Values<Real, kWidth>;

  // Loads the first `count`. The others are zero.
  KEEL_DEVICE static Stored load(const Element* from, int count) {
    Stored stored{};
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      load_if<kAccessBytes>(i < count, stored.words_ + i * kAccessWords, from + i);
    }
    return stored;
  }

  KEEL_DEVICE static Stored of(const Wide& values) {
    if constexpr (sizeof(Element) > 2) {
      return __builtin_bit_cast(Stored, values);
    } else {
      Stored stored;
#pragma unroll
      for (int i = 0; i < kWidth; i += kIsPaired ? 2 : 1) {
        stored.words_[kIsPaired ? i / 2 : i] = Element::pack(values[i], values[i + kIsPaired]);
      }
      return stored;
    }
  }

  KEEL_DEVICE void store(Element* to, int count) const {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      store_if<kAccessBytes>(i < count, to + i, words_ + i * kAccessWords);
    }
  }

  KEEL_DEVICE Wide widened() const {
    if constexpr (sizeof(Element) > 2) {
      return __builtin_bit_cast(Wide, *this);
    } else {
      Wide values;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const u32 bits = kIsPaired ? words_[i / 2] >> (i % 2 * 16) : words_[i];
        values[i] = static_cast<float>(Element{static_cast<u16>(bits)});
      }
      return values;
    }
  }

 private:
  static constexpr int kAccesses = kAligned ? 1 : kWidth;
  static constexpr int kAccessBytes = kWidth / kAccesses * sizeof(Element);
  static constexpr int kAccessWords = ceil_div(kAccessBytes, 4);
  static constexpr bool kIsPaired = sizeof(Element) == 2 && kAccessBytes > 2;

  u32 words_[kAccesses * kAccessWords];
};

// A row of the tensors, or none. None loads as zeros and ignores what is stored.
inline constexpr int kNoRow = -1;

// On the way into a turn.
struct Boundary {
  int row;  // In `resets` and the reset states.
  u32 is_reset;
};

template <class ElementType, int kStripWidth, bool kAligned>
class Strip {
 public:
  using Element = ElementType;
  static constexpr int kWidth = kStripWidth;
  using Loaded = Stored<Element, kWidth, kAligned>;
  using Real = Loaded::Real;
  using Wide = Loaded::Wide;

  // It may lie past the batch or the `units`, and then takes no turns.
  KEEL_DEVICE Strip(const Tensors& tensors, int sequence, int unit, int units)
      : tensors_(tensors),
        sequence_(sequence < tensors.batch && unit < units ? sequence : kNoRow),
        unit_(unit),
        units_(units),
        length_(sequence_ == kNoRow          ? -1
                : tensors.lengths != nullptr ? tensors.lengths[sequence]
                                             : tensors.steps) {}

  // Further on in the same sequence.
  KEEL_DEVICE Strip moved(int units) const {
    Strip other = *this;
    other.unit_ += units;
    if (other.unit_ >= units_) other.sequence_ = other.length_ = kNoRow;
    return other;
  }

  KEEL_DEVICE int unit() const { return unit_; }
  KEEL_DEVICE int sequence() const { return sequence_; }  // Its row in a first or last state.
  KEEL_DEVICE bool ends_at(int turn) const { return turn + 1 == length_; }

  // In reverse, each sequence starts from its own last step. This and `count` avoid branches, which
  // would be most of a small layer's turn.
  KEEL_DEVICE int row(int turn) const {
    const bool takes = (turn >= 0) & (turn < length_);
    const int step = tensors_.reverse ? length_ - 1 - turn : turn;
    u32 start = static_cast<u32>(step) * tensors_.step_stride;
    load_if<4>(takes & (tensors_.starts != nullptr), &start, tensors_.starts + step);
    const u32 row = start + static_cast<u32>(sequence_) * tensors_.sequence_stride;
    return static_cast<int>(row | (takes ? 0 : kNoRow));
  }

  // From [rows, slots, units]. A missing tensor is zero.
  KEEL_DEVICE Loaded load(const void* tensor, int row, int slot = 0, int slots = 1) const {
    return Loaded::load(address(tensor, row, slot, slots), count(tensor, row));
  }

  // For a rare branch. The addition waits for the load inside it. Otherwise every turn would wait
  // after the branch, and then for all the loads that are under way.
  KEEL_DEVICE Wide load_at_once(const void* tensor, int row) const {
    Wide values{};
    values += load(tensor, row).widened();
    return values;
  }

  KEEL_DEVICE void store(const Wide& values, void* tensor, int row, int slot = 0,
                         int slots = 1) const {
    Loaded::of(values).store(address(tensor, row, slot, slots), count(tensor, row));
  }

  // Brings what `load` will want into L2.
  KEEL_DEVICE void prefetch(const void* tensor, int row, int slot = 0, int slots = 1) const {
    prefetch_if(count(tensor, row) > 0, address(tensor, row, slot, slots));
  }

  // Zeros past the last unit and in no row, where weights of zero would not stop a NaN.
  KEEL_DEVICE Wide trimmed(Wide values, int row) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (row == kNoRow || (!kAligned && unit_ + i >= units_)) values[i] = 0;
    }
    return values;
  }

  // Between the rows of two turns. A boundary belongs to the later of its two steps.
  KEEL_DEVICE Boundary boundary(int earlier, int later) const {
    Boundary boundary{tensors_.reverse & (later != kNoRow) ? earlier : later, 0};
    load_if<1>((tensors_.resets != nullptr) & (boundary.row != kNoRow), &boundary.is_reset,
               tensors_.resets + static_cast<u32>(boundary.row));
    return boundary;
  }

  KEEL_DEVICE Boundary boundary_before(int turn) const {
    return boundary(row(turn - 1), row(turn));
  }

  KEEL_DEVICE void prefetch_reset(int row) const {
    prefetch_if((tensors_.resets != nullptr) & (row != kNoRow) & (unit_ == 0),
                tensors_.resets + static_cast<u32>(row));
  }

  // The state that enters a turn, given the one that left the turn before.
  KEEL_DEVICE Wide cross(const Wide& state, const Boundary& boundary, Part part) const {
    if (boundary.is_reset == 0) return state;
    const void* fresh = tensors_.reset_states.*part;
    return fresh == nullptr ? Wide{} : load_at_once(fresh, boundary.row);
  }

  // The derivative of `cross`.
  KEEL_DEVICE Wide cross_back(const Wide& gradient, const Boundary& boundary,
                              void* reset_states_gradient) const {
    if (boundary.is_reset == 0) return gradient;
    store(gradient, reset_states_gradient, boundary.row);
    return {};
  }

 private:
  KEEL_DEVICE int count(const void* tensor, int row) const {
    return ((tensor != nullptr) & (row != kNoRow)) * (kAligned ? 1 : units_ - unit_);
  }

  // There are fewer than 2^31 rows, so one wide multiplication will do.
  KEEL_DEVICE Element* address(const void* tensor, int row, int slot, int slots) const {
    constexpr u32 kBytes = sizeof(Element);
    char* first = static_cast<char*>(const_cast<void*>(tensor)) + unit_ * kBytes +
                  u64{static_cast<u32>(row)} * (slots * units_ * kBytes);
    return reinterpret_cast<Element*>(first + slot * units_ * kBytes);
  }

  const Tensors& tensors_;
  int sequence_;
  int unit_;
  int units_;
  int length_;
};

}  // namespace keel::rnn::cuda
