#include "attention/cpu/capture_gradients.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "attention/cpu/bound_tensors.h"

namespace keel::attention::cpu {
namespace {

constexpr int kFirstLoadRoot = 2;
constexpr float kOne = 1;

// Pairs that share a cell load the same element, so a tile adds them up before it scatters.
struct Cells {
  int origin;
  int row_step;
  int column_step;

  int of(int row, int column) const { return origin + row * row_step + column * column_step; }
};

Cells cells_along(Axis axis) {
  switch (axis) {
    case Axis::kNone:
      return {0, 0, 0};
    case Axis::kQuery:
      return {0, 0, 1};
    case Axis::kKey:
      return {0, 1, 0};
    case Axis::kDistance:
      return {kDiagonal, -1, 1};
    default:
      return {0, kTile, 1};
  }
}

}  // namespace

std::vector<NodeId> backward_roots(const Program& program) {
  std::vector<NodeId> roots{program.score, program.slope};
  for (const TrainableLoad& load : program.trainable_loads) {
    roots.insert(roots.end(), {load.slope, load.element_slope});
    roots.insert(roots.end(), load.indices.begin(), load.indices.end());
  }
  return roots;
}

CaptureGradients::CaptureGradients(const Problem& problem, const Gradients& gradients,
                                   bool is_shared)
    : problem_(problem),
      gradients_(gradients),
      is_shared_(is_shared),
      terms_(problem.program->trainable_loads.empty() ? 0 : kTileArea),
      sums_(terms_.size()) {}

void CaptureGradients::add(const Tile& tile, const Interpreter& modification, Matrix weights,
                           Matrix weight_gradients, const PerQuery& delta) {
  int root = kFirstLoadRoot;
  for (const TrainableLoad& load : problem_.program->trainable_loads) {
    weigh(tile, modification.result(root++), weights, weight_gradients, delta);
    const int first = root++;
    const Operand factors = load.elements == 0 ? Operand{&kOne, 0, 0} : modification.result(first);
    indices_.resize(load.indices.size());
    for (Index& index : indices_) {
      index = {modification.result(root), modification.lane_of(root)};
      ++root;
    }
    for (int element = 0; element < std::max(load.elements, 1); ++element) {
      for (int each = first; each < root; ++each) modification.compute_element(each, element);
      sum(tile, load.axis(), factors);
      scatter(tile, load.axis(), gradients_.captures[load.gradient]);
    }
  }
}

void CaptureGradients::weigh(const Tile& tile, Operand slopes, Matrix weights,
                             Matrix weight_gradients, const PerQuery& delta) {
  for (int row = 0; row < tile.keys; ++row) {
    for (int column = 0; column < tile.queries; ++column) {
      const float weight = weights.row(row)[column];
      const float gradient = weight * (weight_gradients.row(row)[column] - delta[column]);
      // The slope of a masked pair may be NaN.
      terms_[row * kTile + column] = weight == 0 ? 0 : gradient * *slopes.at<float>(row, column);
    }
  }
}

void CaptureGradients::sum(const Tile& tile, Axis axis, Operand factors) {
  const Cells cells = cells_along(axis);
  for (int row = 0; row < tile.keys; ++row) {
    for (int column = 0; column < tile.queries; ++column) {
      const float term = terms_[row * kTile + column];
      if (term != 0) sums_[cells.of(row, column)] += term * *factors.at<float>(row, column);
    }
  }
}

// The keys are the inner loop because they are usually the gradient's last dimension.
void CaptureGradients::scatter(const Tile& tile, Axis axis, const TensorView& gradient) {
  const Cells cells = cells_along(axis);
  for (int column = 0; column < tile.queries; ++column) {
    // Along one axis, the first row and the first column meet every cell.
    const int rows = axis == Axis::kMany || column == 0 ? tile.keys : 1;
    for (int row = 0; row < rows; ++row) {
      const auto sum = static_cast<float>(std::exchange(sums_[cells.of(row, column)], 0));
      if (sum == 0) continue;
      float& element = static_cast<float*>(gradient.data)[offset_at(row, column, gradient)];
      if (is_shared_) {
        std::atomic_ref(element).fetch_add(sum, std::memory_order_relaxed);
      } else {
        element += sum;
      }
    }
  }
}

int64_t CaptureGradients::offset_at(int row, int column, const TensorView& gradient) const {
  int64_t offset = 0;
  for (int dim = 0; dim < gradient.rank; ++dim) {
    const auto& [values, lane] = indices_[dim];
    const int64_t index =
        lane == Lane::kInt64 ? *values.at<int64_t>(row, column) : *values.at<int32_t>(row, column);
    offset += clamp_index(index, gradient.sizes[dim]) * gradient.strides[dim];
  }
  return offset;
}

}  // namespace keel::attention::cpu
