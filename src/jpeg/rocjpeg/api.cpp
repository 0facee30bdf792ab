#include "jpeg/rocjpeg/api.h"

#include <fmt/format.h>

#include <utility>

#include "base/environment.h"
#include "jpeg/vendor.h"

namespace keel::jpeg::rocjpeg {
namespace {

PreferredLibrary preferred;

// Version 0 is not tried: its batches take one set of parameters for all their images.
SharedLibrary open_library() {
  constexpr const char* kSoname = "librocjpeg.so.1";
  return open_vendor_library(
      "TORCHKEEL_ROCJPEG_LIBRARY",
      preferred.followed_by(
          {kSoname, fmt::format("{}/lib/{}", from_environment("ROCM_PATH", "/opt/rocm"), kSoname)}),
      "the rocjpeg back end needs rocJPEG from ROCm 7 or later");
}

}  // namespace

void prefer_library(std::string library) { preferred.set(std::move(library)); }

const Api& api() {
  static const Api instance{open_library()};
  return instance;
}

}  // namespace keel::jpeg::rocjpeg
