// Reads the text that docs/internals/attention-compiler.md describes.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "attention/compiler/graph.h"
#include "attention/compiler/program.h"

namespace keel::attention {

// A well-typed modification, node for node as it was written.
struct Source {
  std::vector<Node> nodes;
  NodeId score = 0;
  NodeId mask = 0;
};

// Throws std::invalid_argument, naming the line. An empty text keeps every score and every pair.
Source parse(std::string_view text, std::span<const CaptureType> captures);

// The type that a load from a tensor of `dtype` has.
Type type_of(DType dtype);

}  // namespace keel::attention
