// Decoding for what the tensor cores do not take: float32, and rows that are not
// whole chunks of 16 bytes. It reads any strides.
//
// A warp takes one row and one split of its keys, 32 keys at a time, and never meets another. Lane
// i finds key i and runs the program on it, while all lanes share the columns of each product. The
// warps of a block take rows that read the same keys, where there are such, and so share them in
// L1.
#pragma once

#include "attention/cuda/kernels/decode_merge.cuh"
#include "attention/cuda/kernels/decode_sequence.cuh"
#include "attention/cuda/kernels/dequantize.cuh"

namespace keel::attention::cuda {

template <class Operands, class Program>
class PlainDecoder {
 public:
  KEEL_DEVICE explicit PlainDecoder(const DecodeArguments& arguments)
      : arguments_(arguments), results_(arguments.results) {
    Digits digits{blockIdx.x * (kDecodeThreads / kWarpSize) + warp_index()};
    const int member = digits.take(arguments.group);
    row_.query = digits.take(results_.queries);
    key_head_ = digits.take(arguments.key_heads);
    row_.head = key_head_ * arguments.group + member;
    split_ = digits.take(results_.splits);
    row_.batch = digits.rest;
  }

  KEEL_DEVICE void run() {
    admit_next_kernel();
    if (row_.batch >= arguments_.program.batch) return;
    for_each_column(arguments_.head_dim, [&](int i, int column) {
      query_[i] = float(row_.element<Element>(arguments_.query, column));
    });
    sequence_ = sequence_of<Program>(arguments_, row_.batch);
    is_faulty_ = sequence_.keys == kFaulty;
    const auto [lower, end] =
        keys_seen_by<true>(sequence_, arguments_.program.sequences.band, row_.query);
#pragma unroll 1
    for (int first = lower + split_ * kWarpSize; first < end;
         first += results_.splits * kWarpSize) {
      const int key = first + lane_index();
      attend({arguments_.program, row_.batch, row_.head, sequence_.position(row_.query),
              op::min(key, end - 1)},
             key < end);
    }
    softmax_.sum = sum_lanes<kWarpSize>(is_faulty_ ? kNaN : softmax_.sum);
    for_each_column(results_.value_dim, [&](int i, int column) {
      write_split<Element>(results_, row_, split_, column, {softmax_, sums_[i]});
    });
  }

 private:
  using Element = typename Operands::Element;
  using CacheElement = typename Operands::CacheElement;
  static_assert(Operands::kQkWidth == Operands::kValueWidth && !Program::kPacked);

  static constexpr int kColumns = Operands::kQkWidth / kWarpSize;  // Of each lane.
  static constexpr int kKeysInFlight = 4;

  template <class Visit>
  KEEL_DEVICE static void for_each_column(int columns, Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (const int column = i * kWarpSize + lane_index(); column < columns) visit(i, column);
    }
  }

  KEEL_DEVICE void attend(const LonePair& pair, bool exists) {
    const Place place = place_of<Program>(arguments_.program, sequence_, pair.key);
    const bool kept =
        exists & has_page<Program>(arguments_.program, place, is_faulty_) & Program::keep(pair);
    const u32 wanted = __ballot_sync(kAllLanes, kept);
    if (wanted == 0) return;

    float product = 0;
    for_each_row(arguments_.key, arguments_.program.sequences.key_scales, arguments_.head_dim,
                 place, wanted, [&](int lane, const auto& key) {
                   float dot = 0;
#pragma unroll
                   for (int i = 0; i < kColumns; ++i) dot += query_[i] * key[i];
                   dot = sum_lanes<kWarpSize>(dot);
                   if (lane == lane_index()) product = dot;
                 });

    const float score =
        kept ? Program::score(pair, __fmul_rn(product, arguments_.scale)) : -kInfinity;
    const float max = max_lanes<kWarpSize>(fmaxf(score, softmax_.max));
    const float rescale = relative_weight(softmax_.max, max);
    const float weight = relative_weight(score, max);
    softmax_ = {max, softmax_.sum * rescale + weight};

    float terms[kColumns] = {};  // Summed apart first, which keeps a long row accurate.
    for_each_row(arguments_.value, arguments_.program.sequences.value_scales, results_.value_dim,
                 place, wanted, [&](int lane, const auto& value) {
                   const float factor = __shfl_sync(kAllLanes, weight, lane);
#pragma unroll
                   for (int i = 0; i < kColumns; ++i) terms[i] += factor * value[i];
                 });
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sums_[i] = sums_[i] * rescale + terms[i];
  }

  // Calls `visit(lane, columns)` with the row at each lane's `place`, or zeros if it is not wanted.
  template <class Visit>
  KEEL_DEVICE void for_each_row(const StridedTensor& cache, const Scales& scales, int columns,
                                const Place& place, u32 wanted, Visit visit) const {
    const i64 own = place.page.low * cache.strides[0] + key_head_ * cache.strides[1] +
                    place.slot * cache.strides[2];
    const float scale = Operands::kIsQuantized ? scale_at(scales, row_.batch, key_head_) : 1;
#pragma unroll 1
    for (int first = 0; first < kWarpSize; first += kKeysInFlight) {
      float rows[kKeysInFlight][kColumns] = {};
#pragma unroll
      for (int row = 0; row < kKeysInFlight; ++row) {
        const auto* start =
            static_cast<const CacheElement*>(cache.data) + __shfl_sync(kAllLanes, own, first + row);
        for_each_column((wanted >> (first + row) & 1) != 0 ? columns : 0, [&](int i, int column) {
          const auto* element = start + column * cache.strides[3];
          if constexpr (Operands::kIsQuantized) {
            rows[row][i] = dequantize<CacheElement>(*reinterpret_cast<const u8*>(element), scale).x;
          } else {
            rows[row][i] = float(*element);
          }
        });
      }
#pragma unroll
      for (int row = 0; row < kKeysInFlight; ++row) visit(first + row, rows[row]);
    }
  }

  const DecodeArguments& arguments_;
  const DecodeResults& results_;
  DecodeRow row_{};
  DecodeSequence sequence_;
  bool is_faulty_;  // For its length, or for a page that this lane has met.
  int key_head_;
  int split_;

  float query_[kColumns] = {};
  PartialSoftmax softmax_{-kInfinity, 0};  // Until the end, the sum is of this lane's keys.
  float sums_[kColumns] = {};
};

}  // namespace keel::attention::cuda
