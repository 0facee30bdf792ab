#include "jpeg/cuda/unstuff.h"

#include <cstring>

#include "base/arithmetic.h"
#include "jpeg/header.h"

namespace keel::jpeg::cuda {
namespace {

constexpr uint8_t kEscape = 0xff;
constexpr uint8_t kFirstRestart = 0xd0;
constexpr int kRestartMarkers = 8;

// Copies up to the next marker, moves both sides past what it has read, and returns the marker.
uint8_t copy_interval(File& data, uint8_t*& stream) {
  for (;;) {
    const auto* escape =
        static_cast<const uint8_t*>(std::memchr(data.data(), kEscape, data.size()));
    const size_t plain = escape != nullptr ? escape - data.data() : data.size();
    size_t code = plain + 1;
    while (code < data.size() && data[code] == kEscape) ++code;  // Fill bytes.
    if (code >= data.size()) throw BadFile("its data has no end marker");

    std::memcpy(stream, data.data(), plain + 1);
    stream += plain;
    const uint8_t marker = data[code];
    data = data.subspan(code + 1);
    if (marker != 0) return marker;
    if (code != plain + 1) throw BadFile("its data has fill bytes before no marker");
    ++stream;
  }
}

}  // namespace

uint8_t unstuff(File data, uint8_t* stream, std::span<Interval> intervals, unsigned piece_bits) {
  uint8_t* end = stream;
  uint8_t marker = 0;
  intervals[0] = {};
  for (size_t next = 1; next < intervals.size(); ++next) {
    if (next > 1 && marker != kFirstRestart + (next - 2) % kRestartMarkers) {
      throw BadFile("a restart marker is missing or out of order");
    }
    marker = copy_interval(data, end);
    const Interval& last = intervals[next - 1];
    const auto bit = static_cast<unsigned>(8 * (end - stream));
    if (bit == last.first_bit) throw BadFile("a part of its data is empty");
    const auto pieces = static_cast<unsigned>(ceil_div(bit - last.first_bit, piece_bits));
    intervals[next] = {bit, last.first_piece + pieces};
  }
  std::memset(end, 0, kStreamPadding);
  return marker;
}

}  // namespace keel::jpeg::cuda
