#include <gtest/gtest.h>

#include <bit>
#include <cstdint>
#include <set>

#include "device/host_cuda.h"
// The kernels' headers come after their stand-in for CUDA.
#include "device/byte_tile.cuh"

namespace keel::device {
namespace {

template <int kBytes>
void expect_a_permutation_without_bank_conflicts() {
  const ByteTile<16, kBytes> tile{};
  std::set<const uint4*> places;
  for (u32 chunk = 0; chunk < tile.kChunks; ++chunk) {
    for (const u32 first_row : {0, 8}) {
      std::set<ptrdiff_t> banks;
      for (u32 row = 0; row < 8; ++row) {
        const uint4* place = &tile.at(first_row, row, chunk);
        EXPECT_EQ(place, &tile.at(0, first_row + row, chunk));
        EXPECT_EQ(place, &tile.at(first_row, row, chunk % 8, chunk / 8 * 8));
        places.insert(place);
        banks.insert((std::bit_cast<intptr_t>(place) - std::bit_cast<intptr_t>(&tile)) / 16 % 8);
      }
      EXPECT_EQ(banks.size(), 8) << kBytes << " bytes, chunk " << chunk;
    }
  }
  EXPECT_EQ(places.size() * sizeof(uint4), sizeof(tile));
}

TEST(ByteTile, EightRowsCoverAllBanks) {
  expect_a_permutation_without_bank_conflicts<64>();
  expect_a_permutation_without_bank_conflicts<128>();
  expect_a_permutation_without_bank_conflicts<512>();
}

}  // namespace
}  // namespace keel::device
