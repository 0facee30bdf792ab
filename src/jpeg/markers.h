// Steps through a JPEG file's markers as libjpeg-turbo does, with every access checked.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "jpeg/header.h"
#include "jpeg/loss.h"
#include "jpeg/signature.h"

namespace keel::jpeg {

// The byte after FF. ITU-T T.81, table B.1.
namespace marker {
inline constexpr int kTemporary = 0x01;
inline constexpr int kFirstFrame = 0xC0;
inline constexpr int kHuffmanTables = 0xC4;
inline constexpr int kExtension = 0xC8;
inline constexpr int kArithmeticConditioning = 0xCC;
inline constexpr int kLastFrame = 0xCF;
inline constexpr int kFirstRestart = 0xD0;
inline constexpr int kLastRestart = 0xD7;
inline constexpr int kStartOfImage = 0xD8;
inline constexpr int kEndOfImage = 0xD9;
inline constexpr int kStartOfScan = 0xDA;
inline constexpr int kQuantizationTables = 0xDB;
inline constexpr int kNumberOfLines = 0xDC;
inline constexpr int kRestartInterval = 0xDD;
inline constexpr int kHierarchy = 0xDE;
inline constexpr int kJfif = 0xE0;
inline constexpr int kExif = 0xE1;
inline constexpr int kAdobe = 0xEE;
inline constexpr int kLastApplication = 0xEF;
inline constexpr int kJpegLsFrame = 0xF7;
inline constexpr int kComment = 0xFE;

// The marker that follows an interval of a scan, unless that is the last.
constexpr int restart_after(size_t interval) {
  return kFirstRestart + static_cast<int>(interval % (kLastRestart - kFirstRestart + 1));
}
}  // namespace marker

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> cause, Args&&... args) {
  throw BadFile(fmt::format(cause, std::forward<Args>(args)...));
}

// What follows a marker's length.
class Segment {
 public:
  Segment(const char* name, std::span<const uint8_t> body) : name_(name), rest_(body) {}

  bool empty() const { return rest_.empty(); }

  std::span<const uint8_t> take(size_t count) {
    if (count > rest_.size()) refuse("its {} is too short", name_);
    const auto taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  int byte() { return take(1)[0]; }

  int word() {
    const auto bytes = take(2);
    return bytes[0] << 8 | bytes[1];
  }

  std::pair<int, int> nibbles() {
    const int both = byte();
    return {both >> 4, both & 15};
  }

  void expect_end() const {
    if (!empty()) refuse("its {} is too long", name_);
  }

 private:
  const char* name_;
  std::span<const uint8_t> rest_;
};

class MarkerReader {
 public:
  explicit MarkerReader(File file) : file_(file) {
    if (!starts_with(file, "\xFF\xD8")) throw BadFile(describe_other_file(file));
  }

  size_t offset() const { return offset_; }
  size_t marker_offset() const { return marker_offset_; }  // Of the latest, with its fill bytes.

  // Passes over entropy-coded data, stray bytes, and the markers that have no segment and change
  // nothing.
  int next_marker() {
    for (;;) {
      marker_offset_ = offset_ = std::min(as_text(file_).find('\xFF', offset_), file_.size());
      int code = 0xFF;
      while (code == 0xFF) code = take(1)[0];
      const bool is_restart = code >= marker::kFirstRestart && code <= marker::kLastRestart;
      if (code != 0 && code != marker::kTemporary && !is_restart) return code;
    }
  }

  // For segments that may hold anything. A length too small to count itself means an empty one.
  std::span<const uint8_t> metadata() { return take(std::max<size_t>(length(), 2) - 2); }

  Segment segment(const char* name) {
    const size_t bytes = length();
    if (bytes < 2) refuse("its {} is too short", name);
    return {name, take(bytes - 2)};
  }

 private:
  size_t length() {
    const auto bytes = take(2);
    return size_t{bytes[0]} << 8 | bytes[1];
  }

  std::span<const uint8_t> take(size_t count) {
    if (count > file_.size() - offset_) throw BadFile(cut_off_cause(file_));
    offset_ += count;
    return file_.subspan(offset_ - count, count);
  }

  File file_;
  size_t offset_ = 2;
  size_t marker_offset_ = 0;
};

}  // namespace keel::jpeg
