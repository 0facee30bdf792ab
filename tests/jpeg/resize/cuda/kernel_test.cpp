// ptxas's report on the kernel, which needs no GPU.
#include "jit/full_speed.h"
#include "jpeg/resize/cuda/backend.h"

namespace keel::jpeg::resizing::cuda {
namespace {

TEST(JpegResizeKernel, CompilesForEachDtypeFromAmpereOn) {
  for (const DType dtype : {DType::kUInt8, DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    jit::expect_full_speed(source(dtype, {"A100", 8, 0}));
  }
  jit::expect_full_speed(source(DType::kFloat32, {"H100", 9, 0}));
}

TEST(JpegResizeKernel, OlderDeviceIsRefusedByName) {
  EXPECT_THAT([] { source(DType::kUInt8, {"T4", 7, 5}); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("the T4 has 7.5")));
}

}  // namespace
}  // namespace keel::jpeg::resizing::cuda
