#include "jpeg/cuda/unstuff.h"

#include <cstring>

#include "base/arithmetic.h"
#include "jpeg/cuda/copy_data.h"
#include "jpeg/markers.h"

namespace keel::jpeg::cuda {
namespace {

constexpr int kRestartMarkers = marker::kLastRestart - marker::kFirstRestart + 1;

// Copies up to the next marker, moves both sides past what it has read, and returns the marker.
uint8_t copy_interval(File& data, uint8_t*& stream) {
  copy_data(data, stream);
  while (!data.empty() && data.front() == kEscape) data = data.subspan(1);  // And any fill bytes.
  if (data.empty()) throw BadFile("its data has no end marker");
  const uint8_t code = data.front();
  if (code == 0) throw BadFile("its data has fill bytes before no marker");
  data = data.subspan(1);
  return code;
}

}  // namespace

uint8_t unstuff(File data, uint8_t* stream, std::span<Interval> intervals, unsigned piece_bits) {
  uint8_t* end = stream;
  uint8_t code = 0;
  intervals[0] = {};
  for (size_t next = 1; next < intervals.size(); ++next) {
    if (next > 1 && code != marker::kFirstRestart + (next - 2) % kRestartMarkers) {
      throw BadFile("a restart marker is missing or out of order");
    }
    code = copy_interval(data, end);
    const Interval& last = intervals[next - 1];
    const auto bit = static_cast<unsigned>(8 * (end - stream));
    if (bit == last.first_bit) throw BadFile("a part of its data is empty");
    const auto pieces = static_cast<unsigned>(ceil_div(bit - last.first_bit, piece_bits));
    intervals[next] = {bit, last.first_piece + pieces};
  }
  std::memset(end, 0, kStreamPadding);
  return code;
}

}  // namespace keel::jpeg::cuda
