#include "jpeg/nvjpeg/api.h"

#include <fmt/format.h>

#include <utility>

#include "base/environment.h"
#include "jpeg/nvjpeg/backend.h"
#include "jpeg/vendor.h"

namespace keel::jpeg::nvjpeg {
namespace {

PreferredLibrary preferred;

SharedLibrary::Names candidates() {
  SharedLibrary::Names names;
  const std::string toolkit = from_environment("CUDA_HOME", "/usr/local/cuda");
  for (const char* soname : {"libnvjpeg.so.13", "libnvjpeg.so.12"}) {
    names.emplace_back(soname);
    names.push_back(fmt::format("{}/lib64/{}", toolkit, soname));
  }
  return preferred.followed_by(std::move(names));
}

}  // namespace

void prefer_library(std::string library) { preferred.set(std::move(library)); }

const Api& api() {
  static const Api instance{
      open_vendor_library("TORCHKEEL_NVJPEG_LIBRARY", candidates(),
                          "the nvjpeg back end needs nvJPEG 12 or 13, which comes with the "
                          "nvidia-nvjpeg package and with the CUDA toolkit")};
  return instance;
}

std::string describe(Status status) {
  constexpr std::array kMeanings{"success",
                                 "not initialised",
                                 "invalid parameter",
                                 "bad JPEG",
                                 "JPEG not supported",
                                 "out of memory",
                                 "execution failed",
                                 "architecture mismatch",
                                 "internal error",
                                 "implementation not supported",
                                 "incomplete bitstream"};
  static_assert(kMeanings.size() == static_cast<size_t>(Status::kIncompleteBitstream) + 1);
  const auto code = static_cast<size_t>(status);
  return fmt::format("{} (status {})", code < kMeanings.size() ? kMeanings[code] : "unknown error",
                     static_cast<int>(status));
}

}  // namespace keel::jpeg::nvjpeg
