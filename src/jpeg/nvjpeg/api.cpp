#include "jpeg/nvjpeg/api.h"

#include <fmt/format.h>

#include <mutex>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "jpeg/nvjpeg/backend.h"
#include "jpeg/vendor.h"

namespace keel::jpeg::nvjpeg {
namespace {

std::mutex preference_mutex;
std::string preferred_library;

std::vector<std::string> candidates() {
  const std::scoped_lock lock(preference_mutex);
  std::vector<std::string> names;
  if (!preferred_library.empty()) names.push_back(preferred_library);
  const std::string toolkit = from_environment("CUDA_HOME", "/usr/local/cuda");
  for (const char* soname : {"libnvjpeg.so.13", "libnvjpeg.so.12"}) {
    names.emplace_back(soname);
    names.push_back(fmt::format("{}/lib64/{}", toolkit, soname));
  }
  return names;
}

}  // namespace

void prefer_library(std::string library) {
  const std::scoped_lock lock(preference_mutex);
  preferred_library = std::move(library);
}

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
