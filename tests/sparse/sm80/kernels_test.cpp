// Plans for real cards, the kernels' layouts on the host, and ptxas's report on each kernel. None
// needs a GPU.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <set>
#include <vector>

#include "device/host_cuda.h"
// The kernels' headers come after their stand-in for CUDA.
#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "sparse/sm80/kernels/layout.cuh"
#include "sparse/sm80/plan.h"
#include "sparse/sm80/source.h"

namespace keel::sparse::sm80 {
namespace {

using cards::kA100;
using cards::kB200;
using cards::kRtx3090;
using cards::kRtx4090;
using cards::kRtx5090;

TEST(SparseMmaPlanning, OneTokenSplitsTheColumnsOfNarrowTiles) {
  for (const auto& card : cards::kBesidesHopper) {
    const Plan plan = plan_linear({1, 4096, 14336}, true, card);
    EXPECT_EQ(plan.design.tiling.tokens(), 8) << card.name;
    EXPECT_GT(plan.design.tiling.splits, 1) << card.name;
    EXPECT_GE(plan.feature_tiles, 128) << card.name;
    EXPECT_NE(plan.design.method, Method::kWidenedAhead) << card.name;
  }
}

TEST(SparseMmaPlanning, LargeBatchesGetLargeTilesAndTheCardsOwnMethod) {
  const auto method = [](bool accurate, const runtime::DeviceInfo& card) {
    const Design design = plan_linear({8192, 4096, 4096}, accurate, card).design;
    EXPECT_GE(design.tiling.tokens() * design.tiling.features(), 128 * 128) << card.name;
    return design.method;
  };
  for (const auto& card : {kA100, kRtx3090, kB200}) {
    EXPECT_EQ(method(true, card), Method::kWidenedAhead) << card.name;
  }
  for (const auto& card : {kRtx4090, kRtx5090}) {
    EXPECT_EQ(method(true, card), Method::kFloat8Accurate) << card.name;
    EXPECT_EQ(method(false, card), Method::kFloat8) << card.name;
  }
}

TEST(SparseMmaPlanning, EveryPlanCoversItsShapeWithinSharedMemory) {
  for (const auto& card : {kA100, kRtx3090, kRtx4090, kB200, kRtx5090}) {
    for (const int64_t tokens : {1, 17, 129, 1000, 1 << 30}) {
      for (const int64_t features : {1, 65, 4097, 1 << 30}) {
        for (const int64_t columns : {0, 1, 129, 1 << 30}) {
          const Plan plan = plan_linear({tokens, features, columns}, true, card);
          const Tiling& tiling = plan.design.tiling;
          EXPECT_NE(plan.design.method, Method::kFloat8);
          EXPECT_GE(tiling.stages, 2);
          EXPECT_LE(plan.design.shared_bytes(), card.shared_bytes_per_block);
          EXPECT_EQ(plan.token_tiles, (tokens - 1) / tiling.tokens() + 1);
          EXPECT_EQ(plan.feature_tiles, (features - 1) / tiling.features() + 1);
        }
      }
    }
  }
}

// The group of a run that a float16 product takes in each of its places.
constexpr std::array<u32, 8> kGroupAt{0, 2, 4, 6, 1, 3, 5, 7};

// Four bytes that count up. Widened as e5m2, each can be read back from its half.
u32 counting_from(u32 first) { return first * 0x01010101 + 0x03020100; }
u32 widened_pair(u32 first) { return first << 8 | (first + 1) << 24; }

TEST(SparseMmaLayout, ValuesInputAndPositionsAgreeOnTheOrderOfGroups) {
  constexpr u32 kLowerRow = 100;
  for (u32 t = 0; t < 4; ++t) {
    const uint4 a =
        widen_values<Float8E5M2>(counting_from(4 * t), counting_from(kLowerRow + 4 * t));
    EXPECT_EQ(a.x, widened_pair(2 * kGroupAt.at(t)));
    EXPECT_EQ(a.y, widened_pair(kLowerRow + 2 * kGroupAt.at(t)));
    EXPECT_EQ(a.z, widened_pair(2 * kGroupAt.at(4 + t)));
    EXPECT_EQ(a.w, widened_pair(kLowerRow + 2 * kGroupAt.at(4 + t)));

    const auto groups = [&](u32 chunk) {
      const u32 column = 16 * chunk + t / 2 * 8;
      return uint2{counting_from(column), counting_from(column + 4)};
    };
    const auto b =
        std::bit_cast<std::array<u32, 4>>(widen_input<Float8E5M2>(groups(0), groups(1), t % 2));
    for (u32 i = 0; i < 4; ++i) {
      EXPECT_EQ(b.at(i), widened_pair(4 * kGroupAt.at(2 * i + t / 2) + t % 2 * 2));
    }

    const u32 nibbles = alternate_nibbles(0x76543210, 0xfedcba98, t % 2);
    for (u32 i = 0; i < 8; ++i) {
      EXPECT_EQ(nibbles >> 4 * i & 15, kGroupAt.at(t % 2 * 4 + i % 4) + i / 4 * 8);
    }
  }
}

TEST(SparseMmaLayout, OnlyZeroNibblesChangeWhateverTheirNeighbours) {
  constexpr std::array<u32, 7> kNibbles{0x0, 0x4, 0x8, 0x9, 0xc, 0xd, 0xe};
  const auto defined = [](u32 nibble) { return nibble == 0 ? 4 : nibble; };
  for (const u32 low : kNibbles) {
    for (const u32 high : kNibbles) {
      EXPECT_EQ(without_zero_nibbles((low | high << 4) * 0x01010101),
                (defined(low) | defined(high) << 4) * 0x01010101);
    }
  }
}

// Each of a card's designs, with the pairings of formats and the two modes dealt out among them.
TEST(SparseMmaKernels, SampledDesignsCompileWithoutSpills) {
  constexpr std::array kFormats{DType::kFloat8E4M3, DType::kFloat8E5M2};
  size_t turn = 0;
  for (const auto& card : cards::kBesidesHopper) {
    SCOPED_TRACE(card.name);
    const std::array modes{designs(false, card), designs(true, card)};
    std::vector<jit::Source> sources;
    for (size_t i = 0; i < modes[0].size(); ++i, ++turn) {
      sources.push_back(linear_source(
          {kFormats.at(turn / 2 % 2), kFormats.at(turn / 4 % 2), modes.at(turn % 2).at(i)}, card));
    }
    for (const jit::Source& source : jit::sample(sources)) jit::expect_no_spills(source);
  }
}

TEST(SparseMmaKernels, WideningCompilesWithoutSpills) {
  jit::spread_over_cards(std::array{DType::kFloat8E4M3, DType::kFloat8E5M2},
                         [](DType input, const runtime::DeviceInfo& card) {
                           jit::expect_no_spills(widening_source(input, card));
                         });
}

}  // namespace
}  // namespace keel::sparse::sm80
