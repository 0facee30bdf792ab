#include "jpeg/cuda/unstuff.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "jpeg/huffman/copy_data.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"

namespace keel::jpeg::cuda {
namespace {

// In parts that the cache still holds when they are sampled.
Copied copy_and_sample(File& data, uint8_t*& end, Samples& samples) {
  Copied all;
  while (all.marker == kNoMarker && !data.empty()) {
    size_t bytes = std::min(kUnstuffedAtOnce, data.size());
    while (bytes < data.size() && data[bytes - 1] == 0xff) ++bytes;  // The next byte explains it.
    File part = data.first(bytes);
    const auto [marker, saw_zeros] = copy_to_marker(part, end);
    all = {marker, all.saw_zeros || saw_zeros};
    data = data.subspan(bytes - part.size());
    samples.take_up_to(end);
  }
  return all;
}

}  // namespace

Samples unstuff(const Scan& scan, File data, uint8_t* stream, std::span<Interval> intervals,
                unsigned piece_bits) {
  const bool may_have_holes = !zeros_are_flat(scan);
  Samples samples(stream, data.size());
  uint8_t* end = stream;
  intervals[0] = {};
  for (size_t next = 1; next < intervals.size(); ++next) {
    uint8_t* const begin = end;
    const auto [ending, saw_zeros] = copy_and_sample(data, end, samples);
    if (next + 1 < intervals.size() && ending != marker::restart_after(next - 1)) {
      throw BadFile("a restart marker is missing or out of order");
    }
    // Zeros may fill the place of lost data. If the blocks need them, the CPU has to judge.
    if (may_have_holes && saw_zeros) end = begin + find_hole({begin, end});
    if (ending == kNoMarker) end -= trailing_zeros({begin, end});
    if (end == begin) throw BadFile("a part of its data is empty");
    samples.take_up_to(end);
    const Interval& last = intervals[next - 1];
    const auto bit = static_cast<unsigned>(8 * (end - stream));
    const auto pieces = static_cast<unsigned>(ceil_div(bit - last.first_bit, piece_bits));
    intervals[next] = {bit, last.first_piece + pieces};
  }
  std::memset(end, 0, kStreamPadding);
  return samples;
}

}  // namespace keel::jpeg::cuda
