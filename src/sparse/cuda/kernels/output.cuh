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

// Where a tile starts in the output. Features are rows of a group's weight.
struct Corner {
  int token;
  int feature;
  int end_token;  // Of the tile's group.
  int group_row;  // Where that group starts in the weight, its scales and the bias.

  KEEL_DEVICE int weight_row() const { return group_row + feature; }
};

// The output's tiles. A wave of blocks covers a band of tokens. For a grouped product, make this
// only after the previous kernel has ended.
template <class Arguments>
class Tiles {
 public:
  KEEL_DEVICE explicit Tiles(const Arguments& arguments)
      : arguments_(arguments),
        token_tiles_(is_listed() ? *arguments.list.count : arguments.token_tiles) {}

  KEEL_DEVICE u32 count() const { return token_tiles_ * arguments_.feature_tiles; }

  KEEL_DEVICE Corner corner(u32 tile, int tile_tokens, int tile_features) const {
    constexpr int kBandTiles = 8;
    const auto [row, column] =
        place_in_bands(tile, token_tiles_, arguments_.feature_tiles, kBandTiles);
    const TokenTile tokens = is_listed() ? arguments_.list.tiles[row]
                                         : TokenTile{row * tile_tokens, arguments_.tokens, 0};
    return {tokens.first, column * tile_features, tokens.end, tokens.group * arguments_.features};
  }

 private:
  KEEL_DEVICE bool is_listed() const { return arguments_.list.tiles != nullptr; }

  const Arguments& arguments_;
  const int token_tiles_;
};

}  // namespace keel::sparse::cuda
