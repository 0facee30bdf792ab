#include "jpeg/cuda/hints.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "jpeg/huffman/bit_reader.h"

namespace keel::jpeg::cuda {
namespace {

// In bytes. The kernel crosses a shorter repetition faster than the host can fall into step before
// it. It is faster still where most MCUs are flat.
constexpr unsigned kShortestCopy = 1536;
constexpr unsigned kShortestFlatArea = 4096;

// Remembers where words were last seen, until others take their entries.
class Sightings {
 public:
  static constexpr unsigned kNever = ~0U;

  explicit Sightings(unsigned expected)
      : entries_(std::clamp(std::bit_ceil(expected), 256U, 4096U)) {}

  // It may mistake another word for this one, but hardly ever does.
  unsigned exchange(uint64_t word, unsigned place) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t hash = (word ^ word >> 32) * kGoldenRatio;
    const Entry entry{static_cast<uint32_t>(hash >> 16) | 1, place};
    const Entry old = std::exchange(entries_[hash >> 48 & (entries_.size() - 1)], entry);
    return old.tag == entry.tag ? old.place : kNever;
  }

 private:
  struct Entry {
    uint32_t tag;  // Odd, or zero in an unused entry. A branch on that alone would often miss.
    unsigned place;
  };

  std::vector<Entry> entries_;
};

// Finds long repetitions in the bytes of one interval after another, from a sample of them.
class RepetitionFinder {
 public:
  struct Found {
    unsigned begin;
    unsigned seen_up_to;
  };

  RepetitionFinder(const uint8_t* stream, const Samples& samples, unsigned longest_interval)
      : stream_(stream), samples_(samples), sightings_(longest_interval / kStride) {}

  std::optional<Found> first_in(unsigned begin, unsigned end) {
    begin_ = begin;
    end_ = end;
    return next(begin);
  }

  bool has_seen_a_word_twice() const { return has_seen_a_word_twice_; }

  // Samples that were seen before count for a repetition, and others against it. That finds flat
  // areas with edges between them, as well as a period so long that few samples meet their like.
  std::optional<Found> next(unsigned from) {
    tried_up_to_ = from;
    unsigned start = 0;
    unsigned evidence = 0;
    for (unsigned sample = ceil_div(from, kStride); sample < end_ / kStride; ++sample) {
      const unsigned place = Samples::place_of(sample);
      const unsigned earlier = sightings_.exchange(samples_[sample], place);
      if (earlier == Sightings::kNever || earlier < begin_) {
        evidence -= std::min(evidence, kStride);
        continue;
      }
      has_seen_a_word_twice_ = true;
      const unsigned seen_up_to = (sample + 1) * kStride;
      if (evidence == 0) start = place;
      evidence += kStride;
      if (const auto begin = start_of_long_copy(earlier, place)) {
        return Found{std::min(start, *begin), seen_up_to};
      }
      if (evidence >= kShortestFlatArea) return Found{start, seen_up_to};
    }
    return std::nullopt;
  }

 private:
  static constexpr unsigned kStride = Samples::kStride;

  // The kernel passes MCUs of up to 32 bits by itself. Their bytes repeat within as many.
  bool is_flat(unsigned place) const {
    return std::ranges::any_of(std::views::iota(1U, 33U), [&](unsigned period) {
      return std::memcmp(stream_ + place, stream_ + place + period, sizeof(uint64_t)) == 0;
    });
  }

  // Nothing if the copy is short or flat, or if it goes on from one that has had its turn.
  std::optional<unsigned> start_of_long_copy(unsigned source, unsigned place) {
    const unsigned distance = place - source;
    const auto is_copy = [&](unsigned first, unsigned bytes) {
      return std::memcmp(stream_ + first - distance, stream_ + first, bytes) == 0;
    };
    if (place + kShortestCopy > end_ || !is_copy(place, kShortestCopy)) return std::nullopt;
    if (is_flat(place)) return std::nullopt;
    unsigned start = place;
    while (start >= begin_ + distance + kStride && is_copy(start - kStride, kStride)) {
      start -= kStride;
      if (start < tried_up_to_) {
        tried_up_to_ = place;
        return std::nullopt;
      }
    }
    // A copy that reaches back to its source is periodic, so the source belongs to it.
    return start <= source + kShortestCopy ? start - distance : start;
  }

  const uint8_t* stream_;
  const Samples& samples_;
  unsigned begin_ = 0;
  unsigned end_ = 0;
  bool has_seen_a_word_twice_ = false;
  unsigned tried_up_to_ = 0;
  Sightings sightings_;
};

// Goes through an interval from MCU to MCU. Where the bits ahead are a copy of those at an earlier
// MCU, it jumps over them. All positions are in bits.
class Walker {
 public:
  Walker(const ScanWork& scan, const Interval* interval, unsigned piece_bits, uint8_t* arena)
      : scan_(scan),
        stream_(arena + scan.stream.bytes),
        tables_(scan.tables.in(arena)),
        hints_(scan.hints.in(arena) + interval->first_piece),
        piece_shift_(std::countr_zero(piece_bits)),
        begin_(interval->first_bit),
        end_(interval[1].first_bit),
        lead_in_(8 * (scan.blocks_per_mcu > 3 ? 3072 : 1024)),
        bit_(begin_) {}

  unsigned bit() const { return bit_; }

  // If the whole picture is periodic, only its first MCU is a safe place to start.
  void cross_start() { walk(0); }

  // A long repetition may have begun before it was noticed, and then the first attempt never fell
  // into step. The longer it is, the more a second attempt from further back is worth.
  void cross(unsigned repetition) {
    constexpr unsigned kCrossedForEachStepBack = 32;
    const unsigned known = bit_;
    const bool was_guessed = approach(repetition);
    walk(0);
    const unsigned step_back = (bit_ - repetition) / kCrossedForEachStepBack;
    if (!was_guessed || step_back <= lead_in_) return;
    bit_ = known;
    approach(repetition - std::min(step_back, repetition));
    walk(repetition);
  }

 private:
  static constexpr unsigned kWindowBits = 56;

  // Returns whether `target` is so far that it started from a guess.
  bool approach(unsigned target) {
    const bool is_far = target > bit_ + lead_in_;
    if (is_far) bit_ = target - lead_in_;
    while (bit_ < target) bit_ = after_mcu();
    return is_far;
  }

  // Leaves hints up to `goal`, and then for as long as it jumps far more than it decodes.
  void walk(unsigned goal) {
    constexpr unsigned kMcusRemembered = 1024;
    constexpr int64_t kPatience = 8 * 4096;  // The longest period.
    constexpr int64_t kJumpedForEachDecoded = 8;
    Sightings sightings(kMcusRemembered);
    for (int64_t patience = kPatience; bit_ < end_ && patience > 0;) {
      const unsigned before = bit_;
      if (bit_ < goal) patience = kPatience;
      const unsigned earlier = sightings.exchange(window_at(bit_), bit_);
      if (earlier != Sightings::kNever && jump_over_copy_of(earlier)) {
        patience = std::min(patience + (bit_ - before) / kJumpedForEachDecoded, kPatience);
      } else {
        move_to(after_mcu(), [&](unsigned /*bit*/) { return before; });
        patience -= bit_ - before;
      }
    }
  }

  uint64_t window_at(unsigned bit) const {
    return load_in_stream_order(stream_ + bit / 8) << (bit % 8) >> (64 - kWindowBits);
  }

  unsigned after_mcu() const {
    BitReader reader(stream_, bit_);
    for (unsigned slot = 0; slot < scan_.blocks_per_mcu; ++slot) {
      const LookupPair& tables = tables_[pick(scan_.table_pattern, slot)];
      const Lookup* table = &tables.dc;
      for (unsigned coefficient = 0; coefficient < kCoefficients; table = &tables.ac) {
        if (reader.bit() >= end_) return end_;
        coefficient += reader.read(*table).advance();
      }
    }
    return std::min<unsigned>(reader.bit(), end_);
  }

  // Where the bits from here on stop being those `distance` before.
  unsigned end_of_copy(unsigned distance) const {
    constexpr unsigned kChunkBytes = 512;
    unsigned bit = bit_;
    while (bit + kWindowBits <= end_ && window_at(bit) == window_at(bit - distance)) {
      bit += kWindowBits;
      // Eight periods are whole bytes, which compare much faster.
      if ((bit - bit_) / 8 <= distance || (bit - bit_) % (8 * kChunkBytes) >= kWindowBits) continue;
      const uint8_t* bytes = stream_ + bit / 8;
      for (;
           bit + 8 * kChunkBytes <= end_ && std::memcmp(bytes, bytes - distance, kChunkBytes) == 0;
           bytes += kChunkBytes) {
        bit = 8 * (bytes + kChunkBytes - stream_);
      }
    }
    return bit;
  }

  // An MCU starts at the same place in a copy as in its source, whose hints name some of them.
  bool jump_over_copy_of(unsigned source) {
    const unsigned distance = bit_ - source;
    const auto mcu_up_to = [&](unsigned bit) {
      const unsigned original = source + (bit - source) % distance;
      return std::max(hints_[(original - begin_) >> piece_shift_], source) + (bit - original);
    };
    const unsigned end = end_of_copy(distance);
    if (end == bit_ || mcu_up_to(end) == bit_) return false;
    move_to(mcu_up_to(end), mcu_up_to);
    return true;
  }

  // Leaves a hint for each piece that starts on the way.
  void move_to(unsigned target, const auto& mcu_up_to) {
    const auto next_piece = [&](unsigned bit) {
      return (bit - begin_ + (1U << piece_shift_) - 1) >> piece_shift_;
    };
    for (unsigned piece = next_piece(bit_), end = next_piece(target); piece < end; ++piece) {
      hints_[piece] = mcu_up_to(begin_ + (piece << piece_shift_));
    }
    bit_ = target;
  }

  const ScanWork& scan_;
  const uint8_t* stream_;
  const LookupPair* tables_;
  unsigned* hints_;
  int piece_shift_;
  unsigned begin_;
  unsigned end_;
  // In a photograph, a guess is in step by then. It takes longer where it has more slots to try.
  unsigned lead_in_;
  unsigned bit_;  // An MCU starts here.
};

}  // namespace

void stage_hints(ScanWork& scan, const Samples& samples, unsigned piece_bits, uint8_t* arena) {
  constexpr unsigned kShortestInterval = 1024;  // In bytes. Its first state is known.
  const std::span intervals(scan.intervals.in(arena), scan.interval_count);
  unsigned longest = 0;
  for (const Interval& interval : intervals) {
    longest = std::max(longest, ((&interval)[1].first_bit - interval.first_bit) / 8);
  }
  RepetitionFinder finder(arena + scan.stream.bytes, samples, longest);
  for (const Interval& interval : intervals) {
    const unsigned begin = interval.first_bit / 8;
    const unsigned end = (&interval)[1].first_bit / 8;
    if (end - begin < kShortestInterval) continue;
    std::optional found = finder.first_in(begin, end);
    if (!found) continue;
    if (!std::exchange(scan.has_hints, true))
      std::fill_n(scan.hints.in(arena), scan.piece_count, 0);

    Walker walker(scan, &interval, piece_bits, arena);
    walker.cross_start();
    for (; found; found = finder.next(std::max(found->seen_up_to, walker.bit() / 8))) {
      if (walker.bit() < 8 * found->seen_up_to) walker.cross(8 * found->begin);
    }
  }
  scan.may_be_flat = finder.has_seen_a_word_twice();
}

}  // namespace keel::jpeg::cuda
