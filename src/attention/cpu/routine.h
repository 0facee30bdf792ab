// Part of a program, lowered to steps that each make one pass over a tile, or over one of its
// sides.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/compiler/program.h"
#include "attention/compiler/scalar.h"
#include "attention/cpu/kernels.h"
#include "keel/attention.h"

namespace keel::attention::cpu {

// What a value varies with inside a tile, and so how many of it there are to compute.
enum class Extent : uint8_t {
  kUniform,
  kQueries,
  kKeys,
  kDistances,  // 2 * kTile - 1 of them, of which each row of the tile is a slice.
  kPairs,
  kSpreadKeys,  // Like kKeys, with each value repeated to fill a vector.
  kTiles,       // For range analysis, where a lane is a whole tile.
};

struct Step {
  enum class Kind : uint8_t {
    kLeaf,         // `op` says which.
    kElementwise,  // Runs `kernel`, or without one evaluates `op` a lane at a time.
    kSpread,       // From kKeys to kSpreadKeys.
    kOffset,       // Input 0, plus the offset of index input 1 along `dim` of capture `index`.
    kGather,       // Reads capture `index` at the sum of two offsets.
    kLoop,         // Folds its input over a row of `index` elements, with `op` and `kernel`.
  };

  Kind kind = Kind::kLeaf;
  Op op = Op::kConst;
  Lane lane = Lane::kInt32;
  Extent extent = Extent::kUniform;
  Dependence dependence = 0;
  std::vector<int> inputs{};  // Earlier steps.
  Elementwise kernel = nullptr;
  Scalar constant{};
  int index = 0;
  int dim = 0;
  std::vector<int> body{};  // Of a loop: the steps that give its input for one element.
  int64_t address = 0;      // Of the result, in bytes into the interpreter's memory.
};

// The tensors that a program reads.
struct Bindings {
  std::span<const TensorView> captures;
  const BlockMask* block_mask = nullptr;
};

struct Routine {
  Bindings bindings;
  std::vector<Step> steps;
  // The order to run them in: first those that do not need the scores, then those that do.
  // The steps of a loop's body are in neither.
  std::vector<int> before_scores;
  std::vector<int> after_scores;
  std::vector<int> results;                     // The step of each root.
  std::vector<std::vector<int>> result_bodies;  // As Step::body, for the roots inside a loop.
  int64_t memory_bytes = 0;                     // The scores come first.
};

// The memory that a step's result takes.
int64_t bytes_of(const Step& step);

Routine lower(const Program& program, std::span<const NodeId> roots, const Bindings& bindings,
              const Kernels& kernels);

// The index in Extent::kDistances of a tile's first query and first key.
inline constexpr int kDiagonal = kTile - 1;

}  // namespace keel::attention::cpu
