// ITU-T T.81, annex G. A refinement scan depends only on which coefficients are not zero so far.
// That is one word for a block, so the scan moves from symbol to symbol without visiting the
// coefficients between them, and a block that is not wanted needs no coefficients at all.
#include "jpeg/huffman/progressive.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "base/cpu/buffer.h"
#include "jpeg/geometry.h"
#include "jpeg/huffman/bit_reader.h"
#include "jpeg/huffman/copy_data.h"
#include "jpeg/huffman/lookup.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"

namespace keel::jpeg {
namespace {

using Ranks = uint64_t;  // A bit for each place in a block's zigzag.

// Of a coefficient's magnitude. No refinement can then carry it beyond 16 bits.
constexpr unsigned kMostMagnitudeBits = 15;

[[noreturn]] void give_up() { throw BadFile("its data is damaged"); }

struct ComponentBlocks {
  WantedBlocks wanted;
  int columns = 0;
  std::vector<Ranks> nonzero;  // Of the AC coefficients.

  // Null if the block is not wanted.
  int16_t* block_at(int row, int column) const {
    const auto [top, left, height, width] = wanted.window;
    const bool is_wanted =
        row >= top && row < top + height && column >= left && column < left + width;
    if (!is_wanted) return nullptr;
    return wanted.coefficients + ((row - top) * width + column - left) * kCoefficients;
  }
};

// What a scan holds of each block's AC coefficients.
class Band {
 public:
  Band(const ProgressiveScan& scan, const Lookup& lookup)
      : lookup_(lookup),
        first_(scan.first_rank),
        last_(scan.last_rank),
        low_bit_(scan.low_bit),
        ranks_(~Ranks{0} << first_ & ~Ranks{0} >> (kCoefficients - 1 - last_)) {}

  void read_first(BitReader& reader, Ranks& nonzero, int16_t* block) {
    if (passes_block()) return;
    std::array<int16_t, kCoefficients> unwanted;  // NOLINT(*-member-init): it is never read.
    if (block == nullptr) block = unwanted.data();
    Ranks found = 0;
    for (unsigned rank = first_ - 1; rank < last_;) {
      const Symbol symbol = reader.read(lookup_);
      rank += symbol.advance();
      if (rank > last_) {
        start_run(symbol);
        break;
      }
      if (symbol.value_bits() + low_bit_ > kMostMagnitudeBits) give_up();
      block[rank] = static_cast<int16_t>(symbol.value() * (1 << low_bit_));
      found |= Ranks{symbol.value_bits() > 0} << rank;
    }
    nonzero |= found;
  }

  // A symbol counts only the zeros that it passes. Each other coefficient on the way has a
  // correction bit, which follows the symbol.
  void read_refinement(BitReader& reader, Ranks& nonzero, int16_t* block) {
    const Ranks known = nonzero & ranks_;
    uint64_t corrections = 0;
    unsigned next = first_;
    if (!passes_block()) {
      std::array<int16_t, kCoefficients> unwanted;  // NOLINT(*-member-init): it is never read.
      int16_t* const target = block == nullptr ? unwanted.data() : block;
      Ranks found = 0;
      for (Ranks zeros = ranks_ & ~known; next <= last_; zeros &= zeros - 1) {
        const Symbol symbol = reader.read(lookup_);
        if (symbol.advance() >= kEndOfBlock) {
          start_run(symbol);
          break;
        }
        const unsigned passed_zeros = symbol.advance() - 1;
        zeros = without_lowest(zeros, passed_zeros);
        if (zeros == 0 || symbol.value_bits() > 1) give_up();
        const unsigned rank = std::countr_zero(zeros);
        reader.append_to(corrections, rank - next - passed_zeros);
        target[rank] = static_cast<int16_t>(symbol.value() * (1 << low_bit_));
        found |= Ranks{symbol.value_bits()} << rank;
        next = rank + 1;
      }
      nonzero |= found;
    }
    if (known == 0) return;
    reader.append_to(corrections, std::popcount(known >> (next - 1) >> 1));
    if (block != nullptr) correct(block, known, corrections);
  }

 private:
  // Short runs are common and hard to predict, so they take no branch.
  static Ranks without_lowest(Ranks ranks, unsigned count) {
    constexpr unsigned kShortRun = 3;
    for (unsigned i = 0; i < kShortRun; ++i) ranks &= ranks - (i < count ? 1 : 0);
    for (unsigned i = kShortRun; i < count; ++i) ranks &= ranks - 1;
    return ranks;
  }

  // One symbol may end the band in many blocks.
  void start_run(const Symbol& symbol) {
    if (symbol.advance() != kEndOfBlock) give_up();
    blocks_to_pass_ = (1U << symbol.value_bits()) + symbol.bits() - 1;
  }

  bool passes_block() {
    if (blocks_to_pass_ == 0) return false;
    --blocks_to_pass_;
    return true;
  }

  // The lowest bit belongs to the last coefficient, and a set bit adds to the magnitude.
  void correct(int16_t* block, Ranks known, uint64_t corrections) const {
    corrections <<= 64 - std::popcount(known);
    for (; known != 0; known &= known - 1, corrections <<= 1) {
      int16_t& coefficient = block[std::countr_zero(known)];
      const int sign = coefficient >> 15 | 1;
      coefficient += static_cast<int16_t>(sign * static_cast<int>(corrections >> 63 << low_bit_));
    }
  }

  const Lookup& lookup_;
  unsigned first_;
  unsigned last_;
  unsigned low_bit_;
  Ranks ranks_;
  unsigned blocks_to_pass_ = 0;
};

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
      const int ending = fetch_interval(rest);
      if (first + step < mcus && ending != marker::restart_after(first / step)) give_up();
      const int64_t count = std::min(step, mcus - first);
      if (scan.first_rank == 0) {
        read_dc(scan, first, count);
      } else if (scan.is_refinement) {
        read_ac<&Band::read_refinement>(scan, first, count);
      } else {
        read_ac<&Band::read_first>(scan, first, count);
      }
    }
  }

 private:
  // Returns the marker that ends it. Zeros at the end of a file may stand for lost data.
  int fetch_interval(File& rest) {
    uint8_t* end = stream_.data();
    const int ending = copy_to_marker(rest, end).marker;
    if (ending == kNoMarker) end -= trailing_zeros({stream_.data(), end});
    std::fill_n(end, kBlockPadding, 0);
    stream_bits_ = 8 * (end - stream_.data());
    return ending;
  }

  // Calls `visit(row, column)` for `count` cells of a grid, in reading order.
  static void for_each_cell(int columns, int64_t first, int64_t count, const auto& visit) {
    auto row = static_cast<int>(first / columns);
    for (auto column = static_cast<int>(first % columns); count > 0; --count) {
      visit(row, column);
      if (++column == columns) column = 0, ++row;
    }
  }

  void read_dc(const ProgressiveScan& scan, int64_t first_mcu, int64_t mcus) {
    BitReader reader(stream_.data(), 0);
    std::array<int, kMostScanComponents> sums{};
    const auto read_bits = [&](size_t member) {
      if (scan.is_refinement) {
        uint64_t bit = 0;
        reader.append_to(bit, 1);
        return static_cast<int>(bit);
      }
      const Symbol symbol = reader.read(lookups_[member]);
      if (symbol.entry == kNoSymbol) give_up();
      return sums[member] += symbol.value();
    };
    for_each_cell(mcus_of(header_, scan).width, first_mcu, mcus, [&](int row, int column) {
      for (size_t member = 0; member < scan.components.size(); ++member) {
        const int index = scan.components[member].index;
        const auto [across, down] = blocks_in_mcu(scan, header_.components[index]);
        for (int y = row * down; y < (row + 1) * down; ++y) {
          for (int x = column * across; x < (column + 1) * across; ++x) {
            const int bits = read_bits(member) * (1 << scan.low_bit);
            if (bits != static_cast<int16_t>(bits) || reader.bit() > stream_bits_) give_up();
            if (int16_t* block = components_[index].block_at(y, x)) {
              block[0] = static_cast<int16_t>(block[0] | bits);
            }
          }
        }
      }
    });
  }

  template <auto kRead>
  [[gnu::flatten]] void read_ac(const ProgressiveScan& scan, int64_t first_block, int64_t blocks) {
    BitReader reader(stream_.data(), 0);
    Band band(scan, lookups_.front());
    ComponentBlocks& component = components_[scan.components.front().index];
    Ranks* nonzero = &component.nonzero[first_block];
    for_each_cell(component.columns, first_block, blocks, [&](int row, int column) {
      (band.*kRead)(reader, *nonzero++, component.block_at(row, column));
      if (reader.bit() > stream_bits_) give_up();
    });
  }

  File file_;
  const Header& header_;
  std::vector<ComponentBlocks> components_;
  std::array<Lookup, kMostScanComponents> lookups_;  // Of the current scan.
  Buffer<uint8_t> stream_;                           // The current restart interval.
  size_t stream_bits_ = 0;
};

}  // namespace

void decode_progression(File file, const Header& header, std::span<const WantedBlocks> wanted) {
  ProgressionDecoder decoder(file, header, wanted);
  for (const ProgressiveScan& scan : header.progression) decoder.decode(scan);
}

}  // namespace keel::jpeg
