#include "jpeg/huffman/progressive.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/cpu/buffer.h"
#include "jpeg/geometry.h"
#include "jpeg/huffman/band.h"
#include "jpeg/huffman/bit_reader.h"
#include "jpeg/huffman/copy_data.h"
#include "jpeg/huffman/lookup.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"

namespace keel::jpeg {
namespace {

class ProgressionDecoder {
 public:
  // NOLINTNEXTLINE(*-member-init): only the lookups that are built are used.
  ProgressionDecoder(File file, const Header& header, std::span<const WantedBlocks> wanted)
      : file_(file), header_(header), stream_(std::ssize(file) + kBlockPadding) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Size blocks = covering(samples_of(header, header.components[i]), {8, 8});
      components_.push_back({wanted[i], blocks.width, std::vector<Ranks>(blocks.area())});
      const Box& window = wanted[i].window;
      std::fill_n(wanted[i].coefficients, window.height * window.width * kCoefficients, 0);
    }
  }

  void decode(const ProgressiveScan& scan) {
    for (size_t i = 0; i < scan.components.size(); ++i) {
      if (scan.first_rank > 0) {
        build_lookup(scan.components[i].ac, Coding::kBand, lookups_.at(i));
      } else if (!scan.is_refinement) {
        build_lookup(scan.components[i].dc, Coding::kDc, lookups_.at(i));
      }
    }
    const int64_t mcus = mcus_of(header_, scan).area();
    const int64_t step = scan.restart_interval == 0 ? mcus : scan.restart_interval;
    File rest = file_.subspan(scan.data_offset);
    for (int64_t first = 0; first < mcus; first += step) {
      uint8_t* end = stream_.data();
      const int ending = copy_to_marker(rest, end).marker;
      const bool is_last = first + step >= mcus;
      if (!is_last && ending != marker::restart_after(first / step)) give_up_progression();
      // Zeros at the end of a file may stand for lost data.
      if (ending == kNoMarker) end -= trailing_zeros({stream_.data(), end});
      std::fill_n(end, kBlockPadding, 0);

      const CodedInterval interval{{stream_.data(), end}, first, is_last ? mcus - first : step};
      if (scan.first_rank == 0) {
        decode_dc(scan, interval);
      } else {
        decode_band(scan, lookups_.front(), interval, components_[scan.components.front().index]);
      }
    }
  }

 private:
  // A block's place in its MCU.
  struct Slot {
    const WantedBlocks* wanted;
    size_t member;  // Of the scan's components.
    Size blocks;    // That component's, in an MCU.
    int row;
    int column;
  };

  std::span<const Slot> list_slots(const Scan& scan,
                                   std::array<Slot, kMostBlocksInMcu>& slots) const {
    size_t count = 0;
    for (size_t member = 0; member < scan.components.size(); ++member) {
      const int index = scan.components[member].index;
      const Size blocks = blocks_in_mcu(scan, header_.components[index]);
      for (int i = 0; i < blocks.area(); ++i) {
        slots.at(count++) = {&components_[index].wanted, member, blocks, i / blocks.width,
                             i % blocks.width};
      }
    }
    return std::span(slots).first(count);
  }

  [[gnu::flatten]] void decode_dc(const ProgressiveScan& scan,
                                  const CodedInterval& interval) const {
    std::array<Slot, kMostBlocksInMcu> storage{};
    const std::span<const Slot> slots = list_slots(scan, storage);
    BitReader reader(interval.stream.data(), 0);
    std::array<int, kMostScanComponents> sums{};
    const auto read_bits = [&](size_t member) {
      if (scan.is_refinement) {
        uint64_t bit = 0;
        reader.append_to(bit, 1);
        return static_cast<int>(bit);
      }
      const Symbol symbol = reader.read(lookups_[member]);
      if (symbol.entry == kNoSymbol) give_up_progression();
      return sums[member] += symbol.value();
    };
    interval.for_each_mcu(mcus_of(header_, scan).width, [&](int mcu_row, int mcu_column) {
      for (const auto& [wanted, member, blocks, row, column] : slots) {
        const int bits = read_bits(member) << scan.low_bit;
        if (bits != static_cast<int16_t>(bits)) give_up_progression();
        int16_t* block =
            wanted->block_at(mcu_row * blocks.height + row, mcu_column * blocks.width + column);
        if (block != nullptr) block[0] = static_cast<int16_t>(block[0] | bits);
      }
      if (reader.bit() > 8 * interval.stream.size()) give_up_progression();
    });
  }

  File file_;
  const Header& header_;
  std::vector<ComponentBlocks> components_;
  std::array<Lookup, kMostScanComponents> lookups_;  // Of the current scan.
  Buffer<uint8_t> stream_;                           // The current restart interval.
};

}  // namespace

void decode_progression(File file, const Header& header, std::span<const WantedBlocks> wanted) {
  ProgressionDecoder decoder(file, header, wanted);
  for (const ProgressiveScan& scan : header.progression) decoder.decode(scan);
}

}  // namespace keel::jpeg
