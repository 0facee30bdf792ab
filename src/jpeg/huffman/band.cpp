// ITU-T T.81, annex G. A refinement scan depends only on which coefficients are not zero so far.
// That is one word for a block, so the scan moves from symbol to symbol without visiting the
// coefficients between them, and a block that is not wanted needs no coefficients at all.
//
// Compiled for each instruction set, mostly for its bit operations. One is picked at run time.
#include "jpeg/huffman/band.h"

#include <array>
#include <bit>

#include "base/cpu/targets.h"
#include "jpeg/huffman/bit_reader.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jpeg/huffman/band.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace keel::jpeg::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Of a coefficient's magnitude. No refinement can then carry it beyond 16 bits.
constexpr unsigned kMostMagnitudeBits = 15;

// The ranks whose bit is set. Each has one, from the highest bit of `bits` down.
HWY_INLINE Ranks ranks_chosen_by(uint64_t bits, Ranks ranks) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  const auto swap = [&](int width, uint64_t lower) {
    bits = (bits & lower) << width | (bits >> width & lower);
  };
  swap(1, 0x5555555555555555);
  swap(2, 0x3333333333333333);
  swap(4, 0x0f0f0f0f0f0f0f0f);
  return _pdep_u64(__builtin_bswap64(bits), ranks);
#else
  Ranks chosen = 0;
  for (; ranks != 0; ranks &= ranks - 1, bits <<= 1) chosen |= ranks & -ranks & -(bits >> 63);
  return chosen;
#endif
}

// Short runs are common and hard to predict, so they take no branch.
HWY_INLINE Ranks without_lowest(Ranks ranks, unsigned count) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3  // AMD's first processors with AVX2 are slow at this.
  return _pdep_u64(~Ranks{0} << count, ranks);
#else
  constexpr unsigned kShortRun = 3;
  for (unsigned i = 0; i < kShortRun; ++i) ranks &= ranks - (i < count ? 1 : 0);
  for (unsigned i = kShortRun; i < count; ++i) ranks &= ranks - 1;
  return ranks;
#endif
}

HWY_INLINE void add_to_magnitudes(int16_t* block, Ranks ranks, int step) {
  const hn::CappedTag<int16_t, 16> tag;
  const auto steps = hn::Set(tag, static_cast<int16_t>(step));
  for (size_t first = 0; first < kCoefficients; first += hn::Lanes(tag)) {
    const Ranks own = ranks >> first;
    const auto chosen = hn::LoadMaskBits(tag, reinterpret_cast<const uint8_t*>(&own));
    const auto values = hn::LoadU(tag, block + first);
    const auto away = hn::IfNegativeThenElse(values, hn::Neg(steps), steps);
    hn::StoreU(hn::Add(values, hn::IfThenElseZero(chosen, away)), tag, block + first);
  }
}

class Band {
 public:
  Band(const ProgressiveScan& scan, const Lookup& lookup, File stream)
      : lookup_(lookup),
        reader_(stream.data(), 0),
        first_(scan.first_rank),
        last_(scan.last_rank),
        low_bit_(scan.low_bit),
        ranks_(~Ranks{0} << first_ & ~Ranks{0} >> (kCoefficients - 1 - last_)) {}

  size_t bit() const { return reader_.bit(); }

  HWY_INLINE void read_first(Ranks& nonzero, int16_t* block) {
    if (passes_block()) return;
    Ranks found = 0;
    for (unsigned rank = first_ - 1; rank < last_;) {
      const Symbol symbol = reader_.read(lookup_);
      rank += symbol.advance();
      if (rank > last_) {
        start_run(symbol);
        break;
      }
      if (symbol.value_bits() > kMostMagnitudeBits - low_bit_) give_up_progression();
      block[rank] = static_cast<int16_t>(symbol.value() << low_bit_);
      found |= Ranks{symbol.value_bits() > 0} << rank;
    }
    nonzero |= found;
  }

  // A symbol counts only the zeros that it passes. Each other coefficient on the way has a
  // correction bit, which follows the symbol.
  HWY_INLINE void read_refinement(Ranks& nonzero, int16_t* block, bool is_wanted) {
    const Ranks known = nonzero & ranks_;
    uint64_t corrections = 0;
    unsigned rank = first_ - 1;
    if (!passes_block()) {
      Ranks found = 0;
      for (Ranks zeros = ranks_ & ~known; rank < last_; zeros &= zeros - 1) {
        const Symbol symbol = reader_.read(lookup_);
        if (symbol.advance() >= kEndOfBlock) {
          start_run(symbol);
          break;
        }
        zeros = without_lowest(zeros, symbol.advance() - 1);
        if (zeros == 0 || symbol.value_bits() > 1) give_up_progression();
        const unsigned if_all_were_zero = rank + symbol.advance();
        rank = std::countr_zero(zeros);
        reader_.append_after_short_symbol(corrections, rank - if_all_were_zero);
        block[rank] = static_cast<int16_t>((2 * symbol.bits() - symbol.value_bits()) << low_bit_);
        found |= Ranks{symbol.value_bits()} << rank;
      }
      nonzero |= found;
    }
    if (known == 0) return;
    reader_.append_to(corrections, std::popcount(known >> rank >> 1));
    if (!is_wanted) return;
    corrections <<= 64 - std::popcount(known);
    add_to_magnitudes(block, ranks_chosen_by(corrections, known), 1 << low_bit_);
  }

 private:
  // One symbol may end the band in many blocks.
  HWY_INLINE void start_run(const Symbol& symbol) {
    if (symbol.advance() != kEndOfBlock) give_up_progression();
    blocks_to_pass_ = (1U << symbol.value_bits()) + symbol.bits() - 1;
  }

  HWY_INLINE bool passes_block() {
    if (blocks_to_pass_ == 0) return false;
    --blocks_to_pass_;
    return true;
  }

  const Lookup& lookup_;
  BitReader reader_;
  unsigned first_;
  unsigned last_;
  unsigned low_bit_;
  Ranks ranks_;
  unsigned blocks_to_pass_ = 0;
};

template <bool kIsRefinement>
HWY_FLATTEN void decode_blocks(const ProgressiveScan& scan, const Lookup& lookup,
                               const CodedInterval& interval, ComponentBlocks& component) {
  Band band(scan, lookup, interval.stream);
  std::array<int16_t, kCoefficients> unwanted{};
  Ranks* nonzero = &component.nonzero[interval.first_mcu];
  interval.for_each_mcu(component.columns, [&](int row, int column) {
    int16_t* const wanted = component.wanted.block_at(row, column);
    int16_t* const block = wanted == nullptr ? unwanted.data() : wanted;
    if constexpr (kIsRefinement) {
      band.read_refinement(*nonzero++, block, wanted != nullptr);
    } else {
      band.read_first(*nonzero++, block);
    }
    if (band.bit() > 8 * interval.stream.size()) give_up_progression();
  });
}

void decode_either(const ProgressiveScan& scan, const Lookup& lookup, const CodedInterval& interval,
                   ComponentBlocks& component) {
  if (scan.is_refinement) return decode_blocks<true>(scan, lookup, interval, component);
  decode_blocks<false>(scan, lookup, interval, component);
}

}  // namespace keel::jpeg::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::jpeg {

HWY_EXPORT(decode_either);

void decode_band(const ProgressiveScan& scan, const Lookup& lookup, const CodedInterval& interval,
                 ComponentBlocks& component) {
  HWY_DYNAMIC_DISPATCH(decode_either)(scan, lookup, interval, component);
}

}  // namespace keel::jpeg
#endif
