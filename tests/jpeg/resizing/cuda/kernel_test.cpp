// ptxas's report on the kernel, which needs no GPU.
#include <array>

#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "jpeg/resizing/cuda/backend.h"

namespace keel::jpeg::resizing::cuda {
namespace {

TEST(JpegResizeKernel, CompilesForEachDtypeFromAmpereOn) {
  constexpr std::array kDtypes{DType::kUInt8, DType::kFloat32, DType::kBFloat16, DType::kFloat16};
  jit::spread_over_cards(kDtypes, [](DType dtype, const runtime::DeviceInfo& card) {
    jit::expect_no_spills(source({dtype}, card));
  });
  jit::expect_no_spills(source({DType::kFloat32}, cards::kH100));
  jit::expect_no_spills(source({.dtype = DType::kBFloat16, .is_cubic = true}, cards::kH100));
}

TEST(JpegResizeKernel, RefusalsGiveTheRequirementAndTheValue) {
  using testing::HasSubstr;
  using testing::Optional;
  Arguments arguments{};
  arguments.height = arguments.width = 256;
  EXPECT_EQ(why_not(arguments, (1 << 23) - 1, cards::kH100), std::nullopt);
  EXPECT_THAT(why_not(arguments, 1 << 23, cards::kH100), Optional(HasSubstr("got 2147483648")));
  EXPECT_THAT(why_not(arguments, 1, cards::kT4), Optional(HasSubstr("the T4 has 7.5")));
}

}  // namespace
}  // namespace keel::jpeg::resizing::cuda
