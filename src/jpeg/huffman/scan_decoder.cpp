#include "jpeg/huffman/scan_decoder.h"

#include <algorithm>

#include "jpeg/geometry.h"
#include "jpeg/huffman/bit_reader.h"
#include "jpeg/huffman/lookup.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"

namespace keel::jpeg {
namespace {

constexpr int kLastRank = kCoefficients - 1;

// The row-major place of each rank in the zigzag. A symbol that leaves the block writes to its last
// place, which is still zero. That spares the end of a block a branch, since its value is zero too.
constexpr auto kPlaces = [] {
  std::array<uint8_t, kCoefficients + Symbol{kNoSymbol, 0}.advance()> places{};
  places.fill(kLastRank);
  int rank = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = std::max(0, diagonal - 7); step <= std::min(diagonal, 7); ++step) {
      const int row = diagonal % 2 == 1 ? step : diagonal - step;
      places[rank++] = 8 * row + diagonal - row;
    }
  }
  return places;
}();

// Returns whether every code was valid.
bool decode_block(BitReader& reader, const LookupPair& lookups, int& dc, Block& block) {
  Symbol symbol = reader.read(lookups.dc);
  dc += symbol.value();
  block[0] = static_cast<int16_t>(dc);
  if (symbol.entry == kNoSymbol || block[0] != dc) return false;
  unsigned rank = 0;
  while (rank < kLastRank) {
    symbol = reader.read(lookups.ac);
    rank += symbol.advance();
    block[kPlaces[rank]] = static_cast<int16_t>(symbol.value());
  }
  return rank == kLastRank || symbol.value_bits() == 0;
}

}  // namespace

// NOLINTNEXTLINE(*-member-init): only the lookups that are built are used.
ScanDecoder::ScanDecoder(File file, const Header& header, const Scan& scan)
    : file_(file),
      rest_(file.subspan(scan.data_offset)),
      zeros_are_flat_(zeros_are_flat(scan)),
      mcus_(mcus_of(header, scan).area()),
      mcus_per_interval_(scan.restart_interval == 0 ? mcus_ : scan.restart_interval),
      stream_(std::ssize(rest_) + kBlockPadding) {
  Slot slot{};
  for (const ScanComponent& member : scan.components) {
    const ScanComponent& last_built = scan.components[slot.lookups];
    if (member.dc != last_built.dc || member.ac != last_built.ac) slot.lookups = slot.component;
    if (slot.lookups == slot.component) build_lookups(member, lookups_[slot.lookups]);
    for (int i = 0; i < blocks_in_mcu(scan, header.components[member.index]).area(); ++i) {
      slots_[blocks_in_mcu_++] = slot;
    }
    ++slot.component;
  }
}

void ScanDecoder::decode_mcu(std::span<Block* const> blocks) {
  if (mcu_ == interval_end_) start_interval();
  BitReader reader(stream_.data(), bit_);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const auto [component, lookups] = slots_[i];
    const bool is_valid = decode_block(reader, lookups_[lookups], dc_[component], *blocks[i]);
    if (reader.bit() > 8 * stream_bytes_) refuse_early_end();
    if (!is_valid) refuse_loss(kBadCode);
  }
  bit_ = reader.bit();
  if (++mcu_ < interval_end_) return;
  if (ending_ == kNoMarker) check_zero_fill();
  if (!zeros_are_flat_) check_holes();
}

void ScanDecoder::check() && {
  Block scratch{};
  std::array<Block*, kMostBlocksInMcu> blocks{};
  blocks.fill(&scratch);
  while (mcu_ < mcus_) decode_mcu(std::span(blocks).first(blocks_in_mcu_));
}

// Bytes that an interval's blocks leave unread are stray, and many cameras write some.
void ScanDecoder::start_interval() {
  if (mcu_ > 0 && ending_ != marker::restart_after(mcu_ / mcus_per_interval_ - 1)) {
    if (ending_ == kNoMarker || ending_ == marker::kEndOfImage) refuse_early_end();
    refuse_loss(kBadRestart);
  }
  uint8_t* end = stream_.data();
  ending_ = copy_to_marker(rest_, end).marker;
  std::fill_n(end, kBlockPadding, 0);
  stream_bytes_ = end - stream_.data();
  bit_ = 0;
  interval_end_ = std::min(interval_end_ + mcus_per_interval_, mcus_);
  dc_.fill(0);
}

// A hole hardly ever gives just the blocks that it replaced. With fewer, the data has ended early,
// and with more, some of it is left over.
void ScanDecoder::check_holes() const {
  const size_t end = (bit_ + 7) / 8;
  if (end == stream_bytes_) return;
  if (end > find_hole({stream_.data(), stream_bytes_}) + kTrustedZeros) refuse_loss(kHole);
}

// Sound data is padded to a byte with ones, so it ends in zeros only if it needs no padding. A flat
// picture may code as many zeros, but then they stop where the end marker was, or just after it.
void ScanDecoder::check_zero_fill() const {
  constexpr size_t kMarkerBytes = 2;
  const size_t first_zero = stream_bytes_ - trailing_zeros({stream_.data(), stream_bytes_});
  if (bit_ <= 8 * first_zero) return;
  const size_t end = bit_ / 8;
  const bool is_flat_picture = zeros_are_flat_ && end + kMarkerBytes >= stream_bytes_;
  if (bit_ % 8 != 0 || (end > first_zero + kTrustedZeros && !is_flat_picture)) refuse_early_end();
}

void ScanDecoder::refuse_early_end() const {
  if (ending_ == kNoMarker) refuse_loss(cut_off_cause(file_));
  refuse_loss(kEndsEarly);
}

}  // namespace keel::jpeg
