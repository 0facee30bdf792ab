// A scan as both back ends see it. NVRTC compiles this too, so it uses no standard header.
//
// A tensor's dimensions are time, one whose sequences a tile takes side by side (the lanes), and
// the remaining, outer ones. With w = 1 and c = lambda for GAE, and the two clipped ratios for
// V-trace, and leaving out each term whose weight is 0:
//
//   excess[t] = w (reward + gamma next_value - value) + gamma c excess[t + 1]
//   target[t] = value + excess[t]
//   advantage[t] = excess[t], or for V-trace w (reward - value) + w gamma target[t + 1]
#pragma once

namespace keel::rnn::advantages {

inline constexpr int kMostOuterDims = 6;

// NOLINTBEGIN(*-avoid-c-arrays)
struct Operand {
  void* data;
  long long step_stride;
  long long lane_stride;
  long long outer_strides[kMostOuterDims];
};

// `value`, unless the number is in a GPU's memory.
struct Number {
  double value;
  const float* as_float;
  const double* as_double;

  constexpr double read() const { return as_float ? *as_float : as_double ? *as_double : value; }
};

enum Role {
  kValue,
  kNextValue,
  kReward,
  kDone,
  kTerminated,
  kLogPi,
  kLogMu,
  kAdvantage,
  kTarget,
  kRoles
};

struct Scan {
  Operand operands[kRoles];
  long long steps;
  long long lanes;
  long long outer_count;
  long long outer_sizes[kMostOuterDims];
  int outer_dims;
  bool is_vtrace;
  Number gamma;
  Number lambda;  // For V-trace, the limit of c.
  Number rho_limit;

  // In elements.
  constexpr long long outer_offset(int role, long long outer) const {
    long long offset = 0;
    for (int dim = 0; dim < outer_dims; ++dim) {
      offset += outer % outer_sizes[dim] * operands[role].outer_strides[dim];
      outer /= outer_sizes[dim];
    }
    return offset;
  }
};
// NOLINTEND(*-avoid-c-arrays)

// How a GPU's thread block cuts up its sequences.
inline constexpr int kBlockThreads = 256;
inline constexpr int kTileArea = 1024;
inline constexpr int kMostTileLanes = 128;

struct BlockArguments {
  Scan scan;
  int tile_steps;  // Powers of two, whose product is kTileArea.
  int tile_lanes;
  bool reads_along_time;  // Whether neighbouring threads take neighbouring steps, or lanes.
  bool writes_along_time;
};

}  // namespace keel::rnn::advantages
