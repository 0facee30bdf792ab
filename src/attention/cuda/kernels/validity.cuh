// Which pairs are valid, whatever the program says: those inside their sequence and its band, whose
// keys have a page.
#pragma once

#include "attention/cuda/kernels/program.cuh"
#include "attention/cuda/kernels/sequences.cuh"

namespace keel::attention::cuda {

struct Interval {
  int first;
  int end;
};

// The band is aligned to the bottom right. Without `kBanded` there is none.
template <bool kBanded>
KEEL_DEVICE Interval keys_seen_by(const Sequence& sequence, Band band, int query) {
  if constexpr (!kBanded) return {0, sequence.keys};
  const int own = query + sequence.keys - sequence.queries;
  return {max(own - band.left, 0), min(own + band.right + 1, sequence.keys)};
}

template <bool kBanded>
KEEL_DEVICE Interval queries_that_see(const Sequence& sequence, Band band, int key) {
  if constexpr (!kBanded) return {0, sequence.queries};
  const int own = key + sequence.queries - sequence.keys;
  return {max(own - band.right, 0), min(own + band.left + 1, sequence.queries)};
}

// Of the pairs that exist.
template <bool kBanded>
KEEL_DEVICE Coverage band_coverage(const Sequence& sequence, Band band, Range<int> queries,
                                   Range<int> keys) {
  if constexpr (!kBanded) return {true, true};
  const Interval top = keys_seen_by<true>(sequence, band, queries.lower);
  const Interval bottom = keys_seen_by<true>(sequence, band, queries.upper);
  return {top.first <= keys.upper && bottom.end > keys.lower,
          bottom.first <= keys.lower && top.end > keys.upper};
}

// For the elements of an Accumulator of up to 128 columns. Its rows are queries, or keys if
// `kTransposed`. As bits, an element's test costs little more than its selection.
template <class Program, bool kTransposed>
class ValidPairs {
 public:
  // `query` and `key` are those of the thread's first element.
  KEEL_DEVICE ValidPairs(const ProgramArguments& program, const Sequence& sequence, int query,
                         int key) {
    const Band band = program.sequences.band;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = (kTransposed ? key : query) + 8 * row * Program::kPeriod;
      const auto [first, end] = kTransposed
                                    ? queries_that_see<Program::kPacked>(sequence, band, own)
                                    : keys_seen_by<Program::kPacked>(sequence, band, own);
      const int start = kTransposed ? query : key;
      const u32 seen = before(end - start) & (Program::kPacked ? ~before(first - start) : ~0U);
      rows_[row] = own < (kTransposed ? sequence.keys : sequence.queries) ? seen : 0;
    }
  }

  KEEL_DEVICE bool operator[](int i) const {
    return (rows_[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1) != 0;
  }

 private:
  // A bit for each of the thread's columns that lies less than `distance` past its first.
  KEEL_DEVICE static u32 before(int distance) {
    const u32 columns = ceil_div<u32>(max(distance, 0), Program::kPeriod);
    return __funnelshift_lc(~0U, 0, columns / 8 * 2 + min(columns % 8, 2U));
  }

  u32 rows_[2];
};

template <class Program, int kColumns, bool kTransposed>
KEEL_DEVICE void hide_invalid(Accumulator<kColumns>& scores,
                              const ValidPairs<Program, kTransposed>& valid,
                              float with = -kInfinity) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) scores[i] = valid[i] ? scores[i] : with;
}

template <int kKeys>
KEEL_DEVICE void hide_holes(Accumulator<kKeys>& scores, const Holes<kKeys>& holes) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int column = scores.column_offset(i);
    const u32 bits = holes.bits[column / kWarpSize] >> scores.first_column();
    scores[i] = (bits >> column % kWarpSize & 1) != 0 ? holes.score : scores[i];
  }
}

}  // namespace keel::attention::cuda
