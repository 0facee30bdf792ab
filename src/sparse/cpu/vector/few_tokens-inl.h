// The product for a few tokens. A vector holds neighbouring values of one row, and a byte shuffle
// picks out their inputs, so the weight is read once and never stored decoded.
#if defined(KEEL_SPARSE_FEW_TOKENS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_SPARSE_FEW_TOKENS_INL_H
#undef KEEL_SPARSE_FEW_TOKENS_INL_H
#else
#define KEEL_SPARSE_FEW_TOKENS_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "sparse/cpu/vector/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::sparse::cpu::HWY_NAMESPACE {

// A byte of `meta` has the positions of this many values.
inline constexpr int kByteValues = 4;

// For each byte of `meta`, the shuffle from eight bfloat16 to the four floats that it keeps. An
// index of 0x80 gives a zero byte.
alignas(64) inline constexpr auto kShuffles = [] {
  std::array<std::array<uint32_t, kByteValues>, 256> shuffles{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int value = 0; value < kByteValues; ++value) {
      const int nibble = defined_nibble(byte >> value / 2 * 4 & 15);
      const int column = value / 2 * 4 + (nibble >> value % 2 * 2 & 3);
      shuffles[byte][value] = 0x01008080 + column * 0x02020000;
    }
  }
  return shuffles;
}();

// Picks the inputs of one vector of values, from `first` on, out of twice as many bfloat16.
class Selector {
 public:
#if HWY_TARGET == HWY_SCALAR
  HWY_INLINE Selector(const uint8_t* meta, int first)
      : column_(first / kByteValues * 8 +
                (kShuffles[meta[first / kByteValues]][first % kByteValues] >> 25)) {}

  HWY_INLINE Floats select(const uint16_t* input) const {
    return splat(std::bit_cast<float>(uint32_t{input[column_]} << 16));
  }

 private:
  uint32_t column_;
#else
  HWY_INLINE Selector(const uint8_t* meta, int first)
      : first_(first), shuffle_(look_up(BitsTag(), meta + first / kByteValues)) {}

  HWY_INLINE Floats select(const uint16_t* input) const {
    const auto columns = hn::LoadU(hn::Repartition<uint16_t, FloatTag>(), input + 2 * first_);
    return hn::BitCast(kFloats, hn::TableLookupBytesOr0(hn::BitCast(BitsTag(), columns), shuffle_));
  }

 private:
  template <typename Tag>
  static HWY_INLINE hn::Vec<Tag> look_up(Tag tag, const uint8_t* meta) {
    constexpr size_t kBytes = hn::MaxLanes(Tag()) / kByteValues;
    if constexpr (kBytes == 1) {
      return hn::Load(tag, kShuffles[*meta].data());
    } else {
      const hn::Half<Tag> half;
      return hn::Combine(tag, look_up(half, meta + kBytes / 2), look_up(half, meta));
    }
  }

  int first_;
  Bits shuffle_;
#endif
};

// Tokens that share the decoding of a row.
inline constexpr int kTokensAtOnce = 4;

// The processor's own prefetching stops at each page.
inline constexpr int kPrefetchBytes = 1024;

// Two sums for each token hide the latency of an addition.
template <DType kDType, int kTokens>
HWY_INLINE void multiply_row(const uint8_t* codes, const uint8_t* meta, int64_t kept,
                             const uint16_t* input, float* sums) {
  Floats partial[kTokens][2];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) partial[t][0] = partial[t][1] = splat(0);

  for (int64_t value = 0; value < kept; value += kWordValues, meta += kWordValues / kByteValues) {
    __builtin_prefetch(codes + value + kPrefetchBytes);
#pragma GCC unroll 4
    for (int v = 0; v < kWordValues / kLanes; ++v) {
      const Floats weights = load_weights<kDType>(codes + value + v * kLanes);
      const Selector selector(meta, v * kLanes);
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        const Floats inputs = selector.select(input + 2 * (t * kept + value));
        partial[t][v % 2] = hn::MulAdd(weights, inputs, partial[t][v % 2]);
      }
    }
  }

#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
    sums[t * kBlockRows] = sum_of_lanes(hn::Add(partial[t][0], partial[t][1]));
  }
}

template <DType kDType, int kTokens>
HWY_NOINLINE void multiply_row_by_all(const uint8_t* codes, const uint8_t* meta, int64_t kept,
                                      const uint16_t* input, int tokens, float* sums) {
  for (; tokens >= kTokens; tokens -= kTokens) {
    multiply_row<kDType, kTokens>(codes, meta, kept, input, sums);
    input += kTokens * 2 * kept;
    sums += kTokens * kBlockRows;
  }
  if constexpr (kTokens > 1) {
    if (tokens > 0)
      multiply_row_by_all<kDType, kTokens - 1>(codes, meta, kept, input, tokens, sums);
  }
}

template <DType kDType>
void multiply_few_of(const RowBlock& block, const uint16_t* input, int tokens, uint8_t* gathered,
                     float* sums) {
  const PackedRows& weight = block.weight;
  const int64_t kept = weight.kept();
  const int64_t slabs = weight.slabs();
  const int64_t row_bytes = slabs * kSlabRowBytes;
  for (int first = 0; first < block.rows; first += kGatheredRows) {
    // A row's slabs lie a multiple of 1 KiB apart, and would evict each other if read in place.
    for (int64_t slab = 0; slab < slabs; ++slab) {
      const uint8_t* meta = weight.meta(block.first + first, slab);
      const uint8_t* later = weight.meta(block.first + first, std::min(slab + 4, slabs - 1));
#pragma GCC unroll 16
      for (int row = 0; row < kGatheredRows; ++row) {
        if (first + row == block.rows) break;
        if (row % 4 == 0) __builtin_prefetch(later + row * kSlabRowBytes);
        std::memcpy(gathered + row * row_bytes + slab * kSlabRowBytes, meta + row * kSlabRowBytes,
                    kSlabRowBytes);
      }
    }
    for (int row = first; row < std::min(block.rows, first + kGatheredRows); ++row) {
      const uint8_t* codes = weight.values(block.first + row);
      multiply_row_by_all<kDType, kTokensAtOnce>(codes, gathered + (row - first) * row_bytes, kept,
                                                 input, tokens, sums + row);
      const float factor = row_factor<kDType>(codes, kept);
      for (int token = 0; token < tokens; ++token) sums[token * kBlockRows + row] *= factor;
    }
  }
}

inline void multiply_few(const RowBlock& block, const uint16_t* input, int tokens, uint8_t* scratch,
                         float* sums) {
  if (block.weight.dtype() == DType::kFloat8E4M3) {
    multiply_few_of<DType::kFloat8E4M3>(block, input, tokens, scratch, sums);
  } else {
    multiply_few_of<DType::kFloat8E5M2>(block, input, tokens, scratch, sums);
  }
}

}  // namespace keel::sparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
