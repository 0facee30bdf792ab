// What can be known of the nvjpeg back end with no GPU.
#include "jpeg/nvjpeg/api.h"

#include <gtest/gtest.h>

#include <cstddef>
#include <type_traits>

#include "jit/cards.h"
#include "jit/full_speed.h"
#include "jpeg/nvjpeg/orient.h"

#if __has_include(<nvjpeg.h>)
#include <nvjpeg.h>
#endif

namespace keel::jpeg::nvjpeg {
namespace {

TEST(Nvjpeg, TheOrientationKernelCompilesForOldAndNewGpus) {
  jit::expect_full_speed(orient_source({}, cards::kT4));
  jit::expect_full_speed(orient_source({}, cards::kH100));
  for (const auto& card : cards::kBesidesHopper) jit::expect_full_speed(orient_source({}, card));
}

#ifdef NVJPEG_VER_MAJOR

// Our name for each of nvjpeg.h's types.
template <class Theirs>
struct Ours : std::type_identity<Theirs> {};
template <class Theirs>
struct Ours<Theirs*> : std::add_pointer<typename Ours<Theirs>::type> {};
template <class Result, class... Parameters>
struct Ours<Result(Parameters...)>
    : std::type_identity<typename Ours<Result>::type(typename Ours<Parameters>::type...)> {};

#define KEEL_RENAMES(theirs, ours) \
  template <>                      \
  struct Ours<theirs> : std::type_identity<ours> {}
KEEL_RENAMES(nvjpegHandle, Handle);
KEEL_RENAMES(nvjpegJpegState, State);
KEEL_RENAMES(nvjpegJpegStream, ParsedFile);
KEEL_RENAMES(nvjpegStatus_t, Status);
KEEL_RENAMES(libraryPropertyType, Property);
KEEL_RENAMES(nvjpegBackend_t, Engine);
KEEL_RENAMES(nvjpegOutputFormat_t, Format);
KEEL_RENAMES(nvjpegImage_t, Image);
KEEL_RENAMES(nvjpegDevAllocator_t, void);
KEEL_RENAMES(nvjpegPinnedAllocator_t, void);
KEEL_RENAMES(CUstream_st, void);

template <class Theirs>
constexpr bool agree(Theirs theirs, typename Ours<Theirs>::type ours) {
  return sizeof(theirs) == sizeof(ours) && static_cast<int>(theirs) == static_cast<int>(ours);
}

TEST(Nvjpeg, OurDeclarationsAreThoseOfItsHeader) {
#define KEEL_SAME_TYPE(member, name, ...) \
  static_assert(std::is_same_v<Ours<decltype(&name)>::type, decltype(Api::member)>);
  KEEL_NVJPEG_FUNCTIONS(KEEL_SAME_TYPE)

  static_assert(agree(NVJPEG_STATUS_SUCCESS, Status::kSuccess));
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
