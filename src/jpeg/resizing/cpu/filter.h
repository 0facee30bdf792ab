// An axis's weights, worked out ahead for a run of target pixels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "jpeg/resizing/axis.h"

namespace keel::jpeg::resizing::cpu {

// Every target has the same number of taps, so that the loop over them is predictable. Those that
// it does not need have no weight, and still lie within the source.
class Filter {
 public:
  Filter(Axis axis, int first_target, int count) : firsts_(count) {
    for (int index = 0; index < count; ++index) {
      const Taps taps = axis.taps(first_target + index);
      taps_ = std::max(taps_, taps.end - taps.first);
    }
    weights_.resize(static_cast<size_t>(count) * taps_);
    for (int index = 0; index < count; ++index) {
      const Taps taps = axis.taps(first_target + index);
      firsts_[index] = std::min(taps.first, static_cast<int>(axis.sources) - taps_);
      const auto row = std::span(weights_).subspan(static_cast<size_t>(index) * taps_, taps_);
      for (int source = taps.first; source < taps.end; ++source) {
        row[source - firsts_[index]] = taps.weight(source);
      }
      const auto sum = static_cast<float>(std::reduce(row.begin(), row.end(), 0.0));
      for (float& weight : row) weight /= sum;
    }
  }

  int first(int index) const { return firsts_[index]; }
  std::span<const float> weights(int index) const {
    return std::span(weights_).subspan(static_cast<size_t>(index) * taps_, taps_);
  }

 private:
  int taps_ = 0;
  std::vector<int> firsts_;
  std::vector<float> weights_;
};

}  // namespace keel::jpeg::resizing::cpu
