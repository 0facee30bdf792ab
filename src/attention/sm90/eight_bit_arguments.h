// What the host and the kernels of the 8-bit forward pass agree on. NVRTC compiles this too.
#pragma once

#include "attention/sm90/arguments.h"

namespace keel::attention::sm90 {

inline constexpr int kCodedKeys = 128;  // In a tile.
inline constexpr int kQuantizingThreads = kCodedKeys / kStripRows * 32;

// A tile of values ends in so many columns of ones, whose product is the sum of a row's weights.
inline constexpr int kColumnsOfOnes = 8;

// The sizes of KeyCodes and ValueCodes.
constexpr int bytes_of_key_codes(int width) { return (width + 127) / 128 * 17 * 1024; }
constexpr int bytes_of_value_codes(int width) {
  return (width + kColumnsOfOnes) * kCodedKeys + 1024;
}

// Of a kernel that quantizes the keys or the values. Its items are tiles of keys.
struct QuantizingArguments {
  Matrices from;
  StridedTensor to;  // Bytes, [batch, key heads, tiles, a tile's bytes].
  int most_decoded;  // As in WorkList.
  CallArguments call;
};

}  // namespace keel::attention::sm90
