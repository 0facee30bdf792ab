// Every kind of kernel compiles for every card, with no GPU.
#include <vector>

#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "rnn/sm80/source.h"

namespace keel::rnn::sm80 {
namespace {

using runtime::DeviceInfo;

constexpr Variant kHalfGru{.cell = Cell::kGru, .dtype = DType::kBFloat16};

TEST(RnnGpuKernels, TheDefaultLoopsCompileWithoutSpillsOnHopper) {
  jit::expect_no_spills(loop_source({.precision = Precision::kTf32}, cards::kH100));
  jit::expect_no_spills(loop_source(
      {.pass = Pass::kBackward, .precision = Precision::kTf32, .tile_rows = 2, .tile_units = 2},
      cards::kH100));
}

TEST(RnnGpuKernels, OnlyCardsWithFastFloat64SumInIt) {
  for (const auto& card : {cards::kA100, cards::kH100, cards::kB200}) {
    EXPECT_THAT(loop_source({}, card).text, testing::HasSubstr("Doubles"));
  }
  for (const auto& card : {cards::kRtx4090, cards::kRtx5090}) {
    EXPECT_THAT(loop_source({}, card).text, testing::HasSubstr("Shuffled"));
  }
}

TEST(RnnGpuKernels, ForwardLoopsCompileForTheOtherCards) {
  const std::vector<Variant> variants{
      {.precision = Precision::kTf32, .tile_rows = 2},
      {.dtype = DType::kFloat16, .projects = true, .aligned = false},
      {.precision = Precision::kIeee},
      {.cell = Cell::kGru, .precision = Precision::kIeee}};
  jit::spread_over_cards(variants, [](const Variant& variant, const DeviceInfo& card) {
    jit::expect_compiles(loop_source(variant, card));
  });
}

TEST(RnnGpuKernels, BackwardLoopsCompileForTheOtherCards) {
  const std::vector<Variant> variants{
      {.cell = Cell::kGru, .precision = Precision::kTf32x3, .aligned = false},
      {.dtype = DType::kBFloat16, .tile_rows = 2, .tile_units = 2},
      {.precision = Precision::kIeee},
      {.precision = Precision::kIeee, .projects = true}};
  jit::spread_over_cards(variants, [](Variant variant, const DeviceInfo& card) {
    variant.pass = Pass::kBackward;
    jit::expect_compiles(loop_source(variant, card));
  });
}

TEST(RnnGpuKernels, SingleStepsCompileForTheOtherCards) {
  const std::vector<Variant> variants{{.precision = Precision::kTf32},
                                      {.precision = Precision::kIeee},
                                      {.cell = Cell::kGru, .precision = Precision::kTf32x3},
                                      kHalfGru};
  jit::spread_over_cards(variants, [](const Variant& variant, const DeviceInfo& card) {
    jit::expect_compiles(step_source(variant, card));
  });
}

TEST(RnnGpuKernels, ProductsCompileForTheOtherCards) {
  const std::vector<ProductVariant> variants{
      {.precision = Precision::kIeee, .right_transposed = true},
      {.precision = Precision::kTf32x3, .left_transposed = true},
      {.precision = Precision::kTf32, .aligned = false},
      {.precision = Precision::kTf32, .right_transposed = true}};
  jit::spread_over_cards(variants, [](const ProductVariant& variant, const DeviceInfo& card) {
    jit::expect_compiles(product_source(variant, card));
  });
}

TEST(RnnGpuKernels, TheSmallKernelsCompileWithoutSpills) {
  const auto check = [](const Variant& variant, const DeviceInfo& card) {
    jit::expect_no_spills(pack_source(variant, card));
    jit::expect_no_spills(bias_source(variant, card));
    jit::expect_no_spills(partial_sums_source({}, card));
  };
  check(kHalfGru, cards::kH100);
  jit::spread_over_cards(std::vector<Variant>{{.precision = Precision::kTf32}, kHalfGru}, check);
}

}  // namespace
}  // namespace keel::rnn::sm80
