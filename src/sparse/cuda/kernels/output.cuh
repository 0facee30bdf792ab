// The output of a linear kernel on any GPU: its tiles, and the scales and the bias that it needs.
#pragma once

#include "device/arithmetic.cuh"
#include "device/types.cuh"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

using namespace device;

template <class T>
KEEL_DEVICE float element(const Vector& vector, int index) {
  return float(static_cast<const T*>(vector.data)[index * vector.stride]);
}

KEEL_DEVICE float bias_of(const Scaling& scaling, int feature) {
  switch (scaling.bias_format) {
    case Format::kFloat32:
      return element<float>(scaling.bias, feature);
    case Format::kFloat16:
      return element<Float16>(scaling.bias, feature);
    case Format::kBFloat16:
      return element<BFloat16>(scaling.bias, feature);
    default:
      return 0;
  }
}

// A place in the output. Features are rows of the weight.
struct Corner {
  int token;
  int feature;
};

// Where the tile numbered `tile` lies, in tiles. A wave of blocks covers a band of tokens.
KEEL_DEVICE Corner place_of(u32 tile, int token_tiles, int feature_tiles) {
  constexpr int kBandTiles = 8;
  const auto [token, feature] = place_in_bands(tile, token_tiles, feature_tiles, kBandTiles);
  return {token, feature};
}

}  // namespace keel::sparse::cuda
