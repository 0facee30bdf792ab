// A compiled modification: all that a back end needs to run it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "attention/compiler/graph.h"
#include "keel/tensor.h"

namespace keel::attention {

struct CaptureType {
  DType dtype = DType::kFloat32;
  int rank = 0;
  bool trainable = false;

  bool operator==(const CaptureType&) const = default;
};

// All that a program is specialised for besides its text. Never a length, a stride or a value.
struct Signature {
  std::vector<CaptureType> captures;
  bool has_block_mask = false;
  // Batch, head, query and key indices are below 2^index_bits, which is 24 or 31. With 24, so are
  // the sizes of the captures.
  int index_bits = 24;
  // With any of these numbers of Program::hazards, the program is the audit that looks for them.
  // If one depends on the score, the audit's score is 0 at a fault and -inf elsewhere.
  std::vector<int> suspects{};

  bool operator==(const Signature&) const = default;
};

struct IntRange {
  int64_t lower = 0;
  int64_t upper = 0;

  static constexpr IntRange just(int64_t value) { return {value, value}; }
  constexpr bool contains(int64_t value) const { return lower <= value && value <= upper; }
  bool operator==(const IntRange&) const = default;
};

// Ints: an index and the size of its dimension, or a divisor and device::kNoSize. See hazards.h.
struct Hazard {
  NodeId value = 0;
  NodeId size = 0;
};

// A load through which the modified score has a derivative by a trainable capture. Each kept pair
// adds `slope` times the gradient of its modified score to the element that `indices` name.
struct TrainableLoad {
  int capture = 0;
  int gradient = 0;  // The capture's place among the trainable ones, as in Gradients::captures.
  // Float: the derivative of the modified score by the loaded value. It may be NaN where the pair's
  // weight is zero.
  NodeId slope = 0;
  std::vector<NodeId> indices;  // Ints, to be wrapped and clamped as those of a kLoad are.
  Dependence dependence = 0;    // Of all the indices together.

  // For a load inside a sum, the length of its row, and otherwise 0. `slope` is then the derivative
  // by the sum, and each element of the row adds that times its own float `element_slope`.
  int elements = 0;
  NodeId element_slope = 0;

  // Pairs of one batch and head that agree along this axis name one element.
  Axis axis() const { return axis_of(dependence & ~kOnElement); }
};

struct Program {
  Signature signature;
  Graph graph;

  // For each int node, the values it can take on any call with this signature.
  std::vector<IntRange> ranges;

  // Bool: whether a pair takes part. It joins the mask, the block mask and the conditions under
  // which the score modification returns -inf. It does not depend on the score or on the lengths.
  NodeId keep = 0;
  // Float: the modified score and its derivative by the score. Both mean nothing, and may be NaN,
  // where `keep` is false. The score may still be -inf, for example when read from a capture.
  NodeId score = 0;
  NodeId slope = 0;

  std::vector<TrainableLoad> trainable_loads;

  std::vector<Hazard> hazards;  // Of `keep` and `score`.
  Hazard culprit;  // In an audit, `keep` says that a pair has a fault, and this is the cause.

  // Bools about a tile of one batch and head, made of kLower and kUpper leaves and of values that
  // are constant over it. If `any_kept` is false no pair is kept; if `all_kept` is true all are.
  NodeId any_kept = 0;
  NodeId all_kept = 0;

  // The same for a tile that takes every `period`-th query and key, which suits a mask that
  // repeats. The lower bounds of the query and the key must then be exact.
  struct {
    int period = 1;
    NodeId any_kept = 0;
    NodeId all_kept = 0;
  } periodic;

  // The values whose bounds over the tile the back end supplies. Each is kQuery, kKey, kBlockState,
  // or a value that depends on just one of query, key and distance (and maybe on batch and head),
  // such as a document id. The bounds have the value's type, which may be bool. Looser bounds are
  // allowed, inside the value's entry in `ranges`. Both bounds are NaN if any value is.
  std::vector<NodeId> bounded;
};

// Parses, simplifies, differentiates and analyses. Memoised and safe from many threads.
std::shared_ptr<const Program> compile(std::string_view text, const Signature& signature);

// The score, the slope and the mask as formulas.
std::string to_string(const Program& program);

}  // namespace keel::attention
