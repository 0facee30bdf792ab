// What can be known of the nvjpeg back end with no GPU.
#include "jpeg/nvjpeg/api.h"

#include <gtest/gtest.h>

#include <cstddef>

#include "base/vendor_types.h"
#include "jit/cards.h"
#include "jit/no_spills.h"
#include "jpeg/nvjpeg/orient.h"

#if __has_include(<nvjpeg.h>)
#include <nvjpeg.h>

namespace keel {
KEEL_SPELLED_AS(nvjpegHandle, jpeg::nvjpeg::Handle);
KEEL_SPELLED_AS(nvjpegJpegState, jpeg::nvjpeg::State);
KEEL_SPELLED_AS(nvjpegJpegStream, jpeg::nvjpeg::ParsedFile);
KEEL_SPELLED_AS(nvjpegStatus_t, jpeg::nvjpeg::Status);
KEEL_SPELLED_AS(libraryPropertyType, jpeg::nvjpeg::Property);
KEEL_SPELLED_AS(nvjpegBackend_t, jpeg::nvjpeg::Engine);
KEEL_SPELLED_AS(nvjpegOutputFormat_t, jpeg::nvjpeg::Format);
KEEL_SPELLED_AS(nvjpegImage_t, jpeg::nvjpeg::Image);
KEEL_SPELLED_AS(nvjpegDevAllocator_t, void);
KEEL_SPELLED_AS(nvjpegPinnedAllocator_t, void);
KEEL_SPELLED_AS(CUstream_st, void);
}  // namespace keel
#endif

namespace keel::jpeg::nvjpeg {
namespace {

TEST(Nvjpeg, TheOrientationKernelCompilesForOldAndNewGpus) {
  jit::expect_no_spills(orient_source({}, cards::kT4));
  jit::expect_no_spills(orient_source({}, cards::kH100));
  for (const auto& card : cards::kBesidesHopper) jit::expect_no_spills(orient_source({}, card));
}

#ifdef NVJPEG_VER_MAJOR

template <class Theirs>
constexpr bool agree(Theirs theirs, Spelled<Theirs> ours) {
  return sizeof(theirs) == sizeof(ours) && static_cast<int>(theirs) == static_cast<int>(ours);
}

TEST(Nvjpeg, OurDeclarationsAreThoseOfItsHeader) {
  KEEL_NVJPEG_FUNCTIONS(KEEL_SAME_TYPE);

  static_assert(agree(NVJPEG_STATUS_SUCCESS, Status::kSuccess));
  static_assert(agree(NVJPEG_STATUS_ALLOCATOR_FAILURE, Status::kOutOfMemory));
  static_assert(agree(NVJPEG_STATUS_INCOMPLETE_BITSTREAM, Status::kIncompleteBitstream));
  static_assert(agree(MAJOR_VERSION, Property::kMajorVersion));
  static_assert(agree(MINOR_VERSION, Property::kMinorVersion));
  static_assert(agree(NVJPEG_BACKEND_DEFAULT, Engine::kDefault));
  static_assert(agree(NVJPEG_BACKEND_HARDWARE, Engine::kHardware));
  static_assert(agree(NVJPEG_OUTPUT_Y, Format::kLuma));
  static_assert(agree(NVJPEG_OUTPUT_RGB, Format::kPlanarRgb));
#ifdef NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION
  static_assert(kInterpolateChroma == (NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION));
#endif

  static_assert(sizeof(Image) == sizeof(nvjpegImage_t));
  static_assert(offsetof(Image, planes) == offsetof(nvjpegImage_t, channel));
  static_assert(offsetof(Image, pitches) == offsetof(nvjpegImage_t, pitch));
  static_assert(sizeof(Image::pitches) == sizeof(nvjpegImage_t::pitch));
  EXPECT_EQ(describe(Status{NVJPEG_STATUS_BAD_JPEG}), "bad JPEG (status 3)");
}

#else

TEST(Nvjpeg, OurDeclarationsAreThoseOfItsHeader) { GTEST_SKIP() << "nvjpeg.h is not installed"; }

#endif

}  // namespace
}  // namespace keel::jpeg::nvjpeg
