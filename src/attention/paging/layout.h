// From validated tensors to the pointers and strides that the back ends read.
#pragma once

#include "attention/paging/arguments.h"
#include "keel/paged_cache.h"

namespace keel::attention::paging {

inline constexpr int kWidestUnit = 16;

// An append quantizes if these differ.
struct DTypes {
  DType tokens = DType::kFloat32;
  DType cache = DType::kFloat32;

  auto operator<=>(const DTypes&) const = default;
};

Append lay_out(const NewTokens& tokens, const PagedCache& cache);

// How many tokens one task copies.
int tile_tokens(const Append& append);

}  // namespace keel::attention::paging
