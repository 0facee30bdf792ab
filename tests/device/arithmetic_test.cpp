#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <utility>
#include <vector>

#include "device/host_cuda.h"
// The kernels' headers come after their stand-in for CUDA.
#include "device/arithmetic.cuh"

namespace keel::device {
namespace {

std::vector<std::pair<int, int>> banded_order(int rows, int columns, int band_rows) {
  std::vector<std::pair<int, int>> places;
  for (int number = 0; number < rows * columns; ++number) {
    const auto [row, column] = place_in_bands(number, rows, columns, band_rows);
    places.emplace_back(row, column);
  }
  return places;
}

TEST(Bands, GoColumnAfterColumnAndTheLastMayBeShort) {
  const std::vector<std::pair<int, int>> expected{{0, 0}, {1, 0}, {0, 1}, {1, 1}, {2, 0}, {2, 1}};
  EXPECT_EQ(banded_order(3, 2, 2), expected);
}

TEST(Bands, ReachEveryPlaceOnce) {
  constexpr int kColumns = 5;
  for (int rows = 1; rows <= 17; ++rows) {
    const auto places = banded_order(rows, kColumns, 8);
    EXPECT_EQ(std::set(places.begin(), places.end()).size(), places.size());
    EXPECT_THAT(places, testing::Each(testing::Pair(testing::Lt(rows), testing::Lt(kColumns))));
  }
}

}  // namespace
}  // namespace keel::device
