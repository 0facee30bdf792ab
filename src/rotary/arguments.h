// A rotation as both back ends see it, and the rules that both apply to each token. NVRTC compiles
// this too, so it uses no standard header.
#pragma once

#include "device/fault.h"

namespace keel::rotary {

using device::Fault;
using device::FaultKind;

// An optional vector of int32 or int64.
struct Indices {
  const int* narrow;
  const long long* wide;
  long long stride;

  constexpr bool exists() const { return narrow != nullptr || wide != nullptr; }
  constexpr long long operator[](long long index) const {
    return narrow != nullptr ? narrow[index * stride] : wide[index * stride];
  }
};

// [batch, token, head, feature], with strides in elements. Packed tokens are a batch of one.
struct Features {
  void* data;
  long long batch_stride;
  long long token_stride;
  long long head_stride;
  long long feature_stride;

  constexpr long long start_of(long long row, int tokens) const {
    return row / tokens * batch_stride + row % tokens * token_stride;
  }
};

struct Table {
  const void* data;
  long long position_stride;
  long long pair_stride;
};

struct Position {
  bool is_padding;  // After the last packed sequence.
  long long value;
};

// A row is a token's place in the flattened batch.
struct Rotation {
  Features from;
  Features to;
  long long rows;
  int tokens;  // In each of the batch's entries.
  int heads;   // Those that are written, of which the first `turned_heads` are not just copied.
  int turned_heads;
  int pairs;
  int copied_features;  // Those after the pairs that are written.

  Table cos;
  Table sin;
  int positions;
  bool interleaved;
  bool conjugate;

  int sequences;
  long long offset;
  Indices offsets;
  Indices cu_seq;
  bool advances;

  constexpr Position position_of(long long row) const {
    const int sequence = cu_seq.exists() ? packed_sequence_of(row) : static_cast<int>(row / tokens);
    if (sequence == sequences) return {true, 0};
    const long long index = cu_seq.exists() ? row - limited(cu_seq[sequence]) : row % tokens;
    const long long first = limited(offset) + (offsets.exists() ? limited(offsets[sequence]) : 0);
    return {false, advances ? first + index : first};
  }

  constexpr Fault check(Position position) const {
    const bool is_right =
        position.is_padding || (0 <= position.value && position.value < positions);
    return fault_of(is_right ? FaultKind::kNone : FaultKind::kAngle, position.value);
  }

  constexpr Fault check_boundary(int index) const {
    const long long boundary = cu_seq[index];
    const bool is_right = index == 0 ? boundary == 0 : boundary >= cu_seq[index - 1];
    return fault_of(is_right && boundary <= tokens ? FaultKind::kNone : FaultKind::kTokenBoundary,
                    boundary);
  }

 private:
  // The first sequence that ends after the row, or else their number.
  constexpr int packed_sequence_of(long long row) const {
    int first = 0;
    for (int end = sequences; first < end;) {
      const int middle = first + (end - first) / 2;
      if (cu_seq[middle + 1] <= row) {
        first = middle + 1;
      } else {
        end = middle;
      }
    }
    return first;
  }

  // Far outside any table, but a sum of a few cannot wrap.
  static constexpr long long limited(long long value) {
    constexpr long long kLimit = 1LL << 60;
    return value < -kLimit ? -kLimit : value > kLimit ? kLimit : value;
  }

  constexpr Fault fault_of(FaultKind kind, long long value) const {
    return {device::Operator::kRotary, kind, value, static_cast<unsigned>(positions)};
  }
};

inline constexpr int kBlockThreads = 256;
inline constexpr int kWidestRun = 8;  // Of features that a thread moves at once: 16 bytes or more.

struct KernelArguments {
  Rotation rotation;
  int tile_rows;  // What one block turns. At most kBlockThreads.
  device::FaultLog faults;
};

}  // namespace keel::rotary
