// Compares results with a reference in double precision.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace keel {

// The scale that a tolerance is relative to.
inline double largest_finite_magnitude(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

// An infinity is near only itself, and NaN is near nothing.
inline testing::AssertionResult are_near(const std::vector<double>& got,
                                         const std::vector<double>& want, double tolerance) {
  if (got.size() != want.size()) {
    return testing::AssertionFailure() << got.size() << " elements, not " << want.size();
  }
  for (size_t i = 0; i < want.size(); ++i) {
    if (got[i] == want[i] || std::abs(got[i] - want[i]) <= tolerance) continue;
    return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not within "
                                       << tolerance << " of " << want[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace keel
