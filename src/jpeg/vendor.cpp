#include "jpeg/vendor.h"

#include <fmt/format.h>

#include <cstdint>
#include <cstring>
#include <new>

#include "base/environment.h"
#include "jpeg/geometry.h"
#include "jpeg/huffman/scan_decoder.h"
#include "jpeg/markers.h"

namespace keel::jpeg {

SharedLibrary open_vendor_library(const char* variable, const SharedLibrary::Names& candidates,
                                  std::string_view need) {
  if (const std::string file = from_environment(variable); !file.empty()) {
    return SharedLibrary::open_or_fail(
        {file}, fmt::format("{} names a library that could not be opened", variable));
  }
  return SharedLibrary::open_or_fail(
      candidates, fmt::format("{}. {} may name its file. It was not found", need, variable));
}

std::optional<std::string> why_not_plain(const Job& job) {
  const Header& header = job.header;
  if (!header.irregularity.empty()) return header.irregularity;
  if (header.precision != 8) return fmt::format("its samples have {} bits", header.precision);
  if (header.color_space != ColorSpace::kGray && header.color_space != ColorSpace::kYCbCr) {
    return "it is neither grey nor YCbCr";
  }
  if (header.scans.size() != 1) return fmt::format("it has {} scans", header.scans.size());
  for (size_t index = 0; index < header.components.size(); ++index) {
    const Component& component = header.components[index];
    const bool may_be_finer = index == 0 && header.color_space == ColorSpace::kYCbCr;
    if (!may_be_finer && component.horizontal * component.vertical != 1) {
      return fmt::format("its component {} has sampling factors of {} x {}", index,
                         component.horizontal, component.vertical);
    }
  }
  if (!entropy_coded_data(job)) return "its scan is cut off, or has a marker out of place";
  return std::nullopt;
}

std::optional<std::string> find_loss(const Job& job) {
  if (job.partial) return std::nullopt;
  try {
    ScanDecoder(job.file, job.header, job.header.scans.front()).check();
    return std::nullopt;
  } catch (const BadFile& error) {
    return error.what();
  } catch (const std::bad_alloc&) {
    fail_to_decode_for_memory(job.header);
  }
}

std::optional<File> entropy_coded_data(const Job& job) {
  const Scan& scan = job.header.scans.front();
  const File rest = job.file.subspan(scan.data_offset);
  const int64_t intervals = intervals_of(job.header, scan);
  int64_t restarts = 0;
  for (size_t at = 0; at + 1 < rest.size(); ++at) {
    const void* found = std::memchr(&rest[at], 0xFF, rest.size() - 1 - at);
    if (found == nullptr) break;
    at = static_cast<const uint8_t*>(found) - rest.data();
    const uint8_t code = rest[at + 1];
    if (code == marker::restart_after(restarts)) {
      ++restarts;
    } else if (code == marker::kEndOfImage && at > 0 && restarts + 1 == intervals) {
      return rest.first(at);
    } else if (code != 0) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace keel::jpeg
