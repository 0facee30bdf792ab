#include "rnn/advantages/layout.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

namespace keel::rnn::advantages {
namespace {

static_assert(kMostOuterDims == kMaxRank - 2);

// A contiguous dimension this long fills a vector, or a sector of a GPU's memory.
constexpr int64_t kEnoughLanes = 8;

struct Dimension {
  int64_t size = 1;
  std::array<int64_t, kRoles> strides{};

  bool continues(const Dimension& inner) const {
    return std::ranges::equal(strides, inner.strides, [&](int64_t own, int64_t other) {
      return own == other * inner.size;
    });
  }

  auto fitness_as_lanes() const {
    return std::pair(strides[kValue] == 1 && size >= kEnoughLanes, size);
  }
};

Dimension dimension_of(const Tensors& tensors, int dim) {
  Dimension dimension{tensors[kValue]->sizes[dim]};
  for (int role = 0; role < kRoles; ++role) {
    const TensorView* tensor = tensors[role];
    if (tensor != nullptr && tensor->sizes[dim] > 1) dimension.strides[role] = tensor->strides[dim];
  }
  return dimension;
}

}  // namespace

Scan lay_out(const Tensors& tensors, int time_dim) {
  std::array<Dimension, kMaxRank> merged;
  int count = 0;
  for (int dim = tensors[kValue]->rank - 1; dim >= 0; --dim) {
    const Dimension dimension = dimension_of(tensors, dim);
    if (dim == time_dim || dimension.size == 1) continue;
    if (count > 0 && dimension.continues(merged[count - 1])) {
      merged[count - 1].size *= dimension.size;
    } else {
      merged[count++] = dimension;
    }
  }
  const auto others = std::span(merged).first(std::max(count, 1));
  std::iter_swap(others.begin(),
                 std::ranges::max_element(others, {}, &Dimension::fitness_as_lanes));

  const Dimension time = dimension_of(tensors, time_dim);
  Scan scan{};
  scan.steps = time.size;
  scan.lanes = others[0].size;
  scan.outer_count = 1;
  for (int role = 0; role < kRoles; ++role) {
    void* data = tensors[role] != nullptr ? tensors[role]->data : nullptr;
    scan.operands[role] = {data, time.strides[role], others[0].strides[role], {}};
  }
  for (const Dimension& outer : others.subspan(1)) {
    for (int role = 0; role < kRoles; ++role) {
      scan.operands[role].outer_strides[scan.outer_dims] = outer.strides[role];
    }
    scan.outer_sizes[scan.outer_dims++] = outer.size;
    scan.outer_count *= outer.size;
  }
  return scan;
}

}  // namespace keel::rnn::advantages
