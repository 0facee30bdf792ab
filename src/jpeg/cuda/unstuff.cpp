#include "jpeg/cuda/unstuff.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "jpeg/cuda/write_through.h"
#include "jpeg/huffman/copy_data.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"

namespace keel::jpeg::cuda {
namespace {

// A stream's newest bytes are in a small buffer, where they are sampled. Then they are written
// through.
class StreamWriter {
 public:
  // NOLINTNEXTLINE(*-member-init): the buffer is written before it is read.
  StreamWriter(uint8_t* stream, Samples& samples, const Progress& progress)
      : stream_(stream), samples_(samples), progress_(progress) {}
  StreamWriter(const StreamWriter&) = delete;
  StreamWriter& operator=(const StreamWriter&) = delete;
  ~StreamWriter() { finish_writing_through(); }

  size_t size() const { return written_ + buffered_; }

  Copied append_to_marker(File& data) {
    Copied all;
    while (all.marker == kNoMarker && !data.empty()) {
      uint8_t* end = &buffer_[buffered_];
      const auto [marker, saw_zeros] = copy_to_marker(data, end, kUnstuffedAtOnce);
      all = {marker, all.saw_zeros || saw_zeros};
      buffered_ = end - buffer_.data();
      if (buffered_ >= kStride) write_strides();
    }
    return all;
  }

  // Makes the stream complete so far.
  File flushed() {
    std::copy_n(buffer_.data(), buffered_, stream_ + written_);
    return {stream_, size()};
  }

  // After `flushed`.
  void cut_to(size_t size) {
    buffered_ = size % kStride;
    written_ = size - buffered_;
    std::copy_n(stream_ + written_, buffered_, buffer_.data());
    if (progress_) progress_(stream_ + written_);
  }

 private:
  static constexpr size_t kStride = Samples::kStride;

  void write_strides() {
    const size_t bytes = buffered_ / kStride * kStride;
    const File strides(buffer_.data(), bytes);
    samples_.take(written_ / kStride, strides);
    write_through(strides, stream_ + written_);
    written_ += bytes;
    buffered_ -= bytes;
    std::copy_n(&buffer_[bytes], buffered_, buffer_.data());
    if (progress_) progress_(stream_ + written_);
  }

  uint8_t* stream_;
  Samples& samples_;
  const Progress& progress_;
  size_t written_ = 0;
  size_t buffered_ = 0;
  alignas(64) std::array<uint8_t, kStride + kUnstuffedAtOnce + kMostBeyondEnough> buffer_;
};

}  // namespace

Samples unstuff(const Scan& scan, File data, uint8_t* stream, std::span<Interval> intervals,
                unsigned piece_bits, const Progress& progress) {
  const bool may_have_holes = !zeros_are_flat(scan);
  Samples samples(data.size());
  StreamWriter writer(stream, samples, progress);
  intervals[0] = {};
  for (size_t next = 1; next < intervals.size(); ++next) {
    const size_t begin = writer.size();
    const auto [ending, saw_zeros] = writer.append_to_marker(data);
    if (next + 1 < intervals.size() && ending != marker::restart_after(next - 1)) {
      throw BadFile("a restart marker is missing or out of order");
    }
    // Zeros may fill the place of lost data. If the blocks need them, the CPU has to judge.
    if (may_have_holes && saw_zeros) {
      writer.cut_to(begin + find_hole(writer.flushed().subspan(begin)));
    }
    if (ending == kNoMarker) {
      writer.cut_to(writer.size() - trailing_zeros(writer.flushed().subspan(begin)));
    }
    if (writer.size() == begin) throw BadFile("a part of its data is empty");
    const Interval& last = intervals[next - 1];
    const auto bit = static_cast<unsigned>(8 * writer.size());
    const auto pieces = static_cast<unsigned>(ceil_div(bit - last.first_bit, piece_bits));
    intervals[next] = {bit, last.first_piece + pieces};
  }
  std::memset(stream + writer.flushed().size(), 0, kStreamPadding);
  return samples;
}

}  // namespace keel::jpeg::cuda
