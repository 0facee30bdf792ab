// What the host and the kernels agree on: tilings and kernel arguments. NVRTC compiles this too, so
// it uses no standard header.
#pragma once

#include "sparse/cuda/arguments.h"

namespace keel::sparse::sm80 {

using namespace cuda;

inline constexpr int kRunColumns = 32;  // Of one float16 product, and of a row's padding.
inline constexpr int kWideningThreads = 256;

// How FP8 gets to the tensor cores.
enum class Method {
  kFloat8,          // As it is. On Ada the sums then keep about 14 bits.
  kFloat8Accurate,  // The same, with each product added to the sums in float32.
  kWidened,         // As float16, which each warp makes in its registers.
  kWidenedAhead,    // The same for the weight, but an earlier kernel has widened the input.
};

// How a linear kernel cuts up its work. Features are rows of the weight.
struct Tiling {
  int warp_features;
  int warp_tokens;
  int feature_warps;  // A block's warps in each direction of its tile.
  int token_warps;
  int splits;  // Warps that take the same part of the tile, each with its own step of every stage.
  int stages;

  constexpr int features() const { return warp_features * feature_warps; }
  constexpr int tokens() const { return warp_tokens * token_warps; }
  constexpr int warps() const { return feature_warps * token_warps * splits; }
  constexpr int threads() const { return warps() * 32; }

  constexpr int stage_bytes(Method method) const {
    const int input_bytes = method == Method::kWidenedAhead ? 2 : 1;
    return (features() * 5 / 8 + tokens() * input_bytes) * kStepColumns * splits;
  }
  constexpr int shared_bytes(Method method) const {
    return stages * stage_bytes(method) + tokens() * 4;
  }
};

struct LinearArguments {
  Matrix input, values, meta;  // Rows of whole chunks. The positions have one for each step.
  void* output;
  Format output_format;
  bool aligned_output;  // Four neighbouring features can be stored at once.
  Scaling scaling;
  int tokens;
  int features;
  int columns;
  TileList list;
  int token_tiles;
  int feature_tiles;
};

struct WideningArguments {
  Matrix input, wide;  // Rows of whole chunks.
  int tokens;
  int columns;
};

}  // namespace keel::sparse::sm80
