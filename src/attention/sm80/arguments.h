// What the host and the kernels agree on: tilings and arguments. NVRTC compiles this too.
#pragma once

#include "attention/cuda/arguments.h"

namespace keel::attention::sm80 {

using namespace cuda;

// A block holds some rows of one side, queries or keys, and streams those of the other past them.
struct Tiling {
  int held;
  int streamed;
  int warps;
  int stages;  // With two, the next tile arrives while the block works on this one.

  constexpr int threads() const { return 32 * warps; }

  // So many warps share a strip of held rows, each summing a part of its columns.
  constexpr int warps_for_strip() const { return warps * kStripRows / held; }

  constexpr TileShape shape(bool holds_keys) const {
    const Tiles own{static_cast<unsigned>(held)};
    const Tiles other{static_cast<unsigned>(streamed)};
    return {holds_keys ? other : own, holds_keys ? own : other};
  }
};

enum class Job { kOutput, kQueryGradient, kKeyGradient };

// Floats after each row in shared memory, so that neither float32 product has a bank conflict.
inline constexpr int kRowPadding = 4;

inline constexpr int kTileAlignment = 1024;  // Of 16-bit tiles, for their swizzle.

// A block keeps rows of Q and K, which have `qk_bytes`, and rows of V and dO.
constexpr int bytes_of_rows(Job job, const Tiling& tiling, int qk_bytes, int value_bytes) {
  return tiling.held * (qk_bytes + (job == Job::kOutput ? 0 : value_bytes)) +
         tiling.stages * tiling.streamed * (qk_bytes + value_bytes);
}

constexpr int float32_shared_bytes(Job job, const Tiling& tiling, int qk_width, int value_width) {
  const int statistics = job == Job::kKeyGradient ? tiling.streamed * int{sizeof(Statistics)} : 0;
  return bytes_of_rows(job, tiling, (qk_width + kRowPadding) * 4, (value_width + kRowPadding) * 4) +
         tiling.stages * statistics;
}

constexpr int half_shared_bytes(Job job, const Tiling& tiling, int qk_width, int value_width) {
  constexpr int kPanelRowBytes = 128;
  const auto padded = [](int bytes, int step) { return (bytes + step - 1) / step * step; };
  const int statistics = padded(tiling.streamed * int{sizeof(Statistics)}, kTileAlignment);
  const int weights_and_gradients = 2 * tiling.held * tiling.streamed * 2;
  return bytes_of_rows(job, tiling, padded(2 * qk_width, kPanelRowBytes),
                       padded(2 * value_width, kPanelRowBytes)) +
         (job == Job::kKeyGradient ? tiling.stages * statistics + weights_and_gradients : 0);
}

struct InputMatrices {
  Matrices query, key, value;
};

struct ForwardArguments {
  InputMatrices inputs;
  Matrices output;
  Totals totals;
  CallArguments call;
};

struct BackwardArguments {
  InputMatrices inputs;
  Saved saved;
  Matrices d_query, d_key, d_value;
  float gradient_scale;    // The scale, times the modification's slope if that is a constant.
  Statistics* statistics;  // Scratch memory, [batch, heads, queries].
  // Where dQ is summed atomically: zeros, [batch, heads, sum_rows x width].
  float* query_sums;
  int sum_rows;
  CallArguments call;
};

}  // namespace keel::attention::sm80
