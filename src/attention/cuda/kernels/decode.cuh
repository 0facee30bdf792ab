// Attention for a few queries, which is bound by reading the keys and values once.
//
// A block holds one tile of rows and takes one split of a sequence's keys. The tiles of keys are
// dealt in turn to all the warps of all the splits, so that any length, and any window of it,
// spreads evenly. Each warp is a pipeline of its own: it copies the tiles that range analysis
// cannot rule out into a ring of stages, and multiplies the oldest. The warps meet twice, once the
// queries are in shared memory and once their results are.
#pragma once

#include "attention/cuda/kernels/decode_merge.cuh"
#include "attention/cuda/kernels/decode_products.cuh"
#include "attention/cuda/kernels/decode_sequence.cuh"

namespace keel::attention::cuda {

inline constexpr int kNoKey = -1;  // Below every band.
inline constexpr int kNoPage = -1;

template <class Operands, DecodeRings kRings, class Program>
class Decoder {
 public:
  KEEL_DEVICE explicit Decoder(const DecodeArguments& arguments)
      : arguments_(arguments), results_(arguments.results) {
    Digits digits{blockIdx.x};
    first_row_ = digits.take(arguments.row_tiles) * kDecodeTile;
    key_head_ = digits.take(arguments.key_heads);
    split_ = digits.take(results_.splits);
    sequence_ = sequence_of<Program>(arguments, digits.rest);
    is_faulty_ = sequence_.keys == kFaulty;
    rows_ = op::min(kDecodeTile, arguments.group * sequence_.queries - first_row_);
    unseen_key_ = (split_ * kRings.warps + warp_) * kDecodeTile;
  }

  KEEL_DEVICE void run() {
    admit_next_kernel();
    if (Program::kPacked && rows_ <= 0) return;
    look_ahead();
    int staged = 0;
#pragma unroll 1
    for (int stage = 0; stage < kRings.stages - 1; ++stage) staged += fetch(stage);
    if constexpr (Operands::kIsQuantized) {
      load_queries_as_halves();
    } else {
      load_queries();
    }
    __syncthreads();

    const DecodeRow rows[2] = {row_at(lane_index() / 4), row_at(lane_index() / 4 + 8)};
    const float scales[2] = {scale_of(lane_index() / 4), scale_of(lane_index() / 4 + 8)};
#pragma unroll 1
    for (int stage = 0; staged > 0; --staged, stage = (stage + 1) % kRings.stages) {
      staged += fetch((stage + kRings.stages - 1) % kRings.stages);
      await_copies<kRings.stages - 1>();
      __syncwarp();
      attend(rows, scales, stage);
      __syncwarp();
    }
    publish();
    __syncthreads();
    merge_warps();
  }

 private:
  using Element = typename Operands::Element;
  using CacheElement = typename Operands::CacheElement;
  using Products = DecodeProducts<Operands>;
  using Scores = DecodeScores;
  static constexpr int kQkWidth = Operands::kQkWidth;
  static constexpr int kValueWidth = Operands::kValueWidth;

  struct Stage {
    StagedTile<kQkWidth * sizeof(CacheElement)> keys;
    StagedTile<kValueWidth * sizeof(CacheElement)> values;
  };

  struct WarpResult {
    float sums[kDecodeTile][kValueWidth + 8];  // Padded against bank conflicts.
    PartialSoftmax softmaxes[kDecodeTile];
  };

  struct Storage {
    union {
      Stage stages[kRings.stages];
      WarpResult result;
    } warps[kRings.warps];
    StagedTile<kQkWidth * sizeof(u16)> queries;
    float query_units[kDecodeTile];                      // Only for a float8 cache.
    int keys[kRings.warps][kRings.stages][kDecodeTile];  // Each row's number, or kNoKey.
  };
  static_assert(sizeof(Storage) <=
                kRings.shared_bytes(kQkWidth, kValueWidth, sizeof(CacheElement)));

  // Rows past the last repeat it.
  KEEL_DEVICE DecodeRow row_at(int row) const {
    const int index = first_row_ + op::min(row, rows_ - 1);
    return {sequence_.number, key_head_ * arguments_.group + index % arguments_.group,
            index / arguments_.group, sequence_.first_query};
  }

  KEEL_DEVICE void load_queries() {
    constexpr int kRowChunks = kQkWidth / kChunkColumns;
#pragma unroll
    for (int first = 0; first < kDecodeTile * kRowChunks; first += kRings.threads()) {
      const int row = (first + threadIdx.x) / kRowChunks;
      const int chunk = (first + threadIdx.x) % kRowChunks;
      uint4 elements{};
      if (row < rows_ && chunk * kChunkColumns < arguments_.head_dim) {
        const u16* source =
            &row_at(row).template element<u16>(arguments_.query, chunk * kChunkColumns);
        const i64 step = arguments_.query.strides[3];
        const auto pair = [&](int i) {
          return source[i * step] | u32{source[(i + 1) * step]} << 16;
        };
        elements = {pair(0), pair(2), pair(4), pair(6)};
      }
      storage_.queries.put(row, chunk, elements);
    }
  }

  // A power of two brings each row's greatest element near the top of float16's range.
  KEEL_DEVICE void load_queries_as_halves() {
#pragma unroll 4
    for (int first = 0; first < kDecodeTile; first += kRings.warps) {
      const int row = first + warp_;
      const Element* source = &row_at(row).template element<Element>(arguments_.query, 0);
      float elements[kQkWidth / kWarpSize];
      float greatest = 0x1p-100F;
#pragma unroll
      for (int i = 0; i < kQkWidth / kWarpSize; ++i) {
        // Without a branch, all the loads wait together.
        const int column = i * kWarpSize + lane_index();
        const i64 offset = op::min(column, arguments_.head_dim - 1) * arguments_.query.strides[3];
        const float element = float(Element{__ldg(&source[offset].bits)});
        elements[i] = column < arguments_.head_dim ? element : 0;
        greatest = fmaxf(greatest, fabsf(elements[i]));
      }
      const int exponent =
          int(__reduce_max_sync(kAllLanes, __float_as_uint(greatest)) >> 23) - 127 - 14;
      storage_.query_units[row] = __int_as_float((127 + exponent) << 23);
#pragma unroll
      for (int i = 0; i < kQkWidth / kWarpSize; ++i) {
        const int place = Products::query_place(i * kWarpSize + lane_index());
        storage_.queries.put_element(
            row, place, round_to<Float16>(elements[i] * __int_as_float((127 - exponent) << 23)));
      }
    }
  }

  // What makes a score of a row's product.
  KEEL_DEVICE float scale_of(int row) const {
    if constexpr (!Operands::kIsQuantized) return arguments_.scale;
    return arguments_.scale * storage_.query_units[row] * cache_unit(sequences().key_scales);
  }

  KEEL_DEVICE float cache_unit(const Scales& scales) const {
    if constexpr (Operands::kIsQuantized) {
      return scale_at(scales, sequence_.number, key_head_) * kHalfUnit<CacheElement>;
    }
    return 1;
  }

  KEEL_DEVICE bool may_keep(int first_key) const {
    if (first_key >= sequence_.keys) return false;
    const Range<int> queries{row_at(0).query, row_at(rows_ - 1).query};
    const Range<int> keys = indices_from(first_key, kDecodeTile, sequence_.keys);
    if (!band_coverage<true>(sequence_, band(), queries, keys).any_kept) return false;
    const Range<int> positions{sequence_.position(queries.lower),
                               sequence_.position(queries.upper)};
#pragma unroll 1
    for (int row = 0; row < op::min(rows_, arguments_.group); ++row) {
      const Region region = region_of<Program>(arguments_.program, sequence_.number,
                                               row_at(row).head, positions, keys);
      if (Program::cover(region).any_kept) return true;
    }
    return false;
  }

  // The first key of this warp's next tile, or kNoKey. Each lane judges one tile of a round.
  KEEL_DEVICE int next_tile() {
    const int step = results_.splits * kRings.warps * kDecodeTile;
    while (wanted_ == 0) {
      if (unseen_key_ >= sequence_.keys) return kNoKey;
      wanted_ = __ballot_sync(kAllLanes, may_keep(unseen_key_ + lane_index() * step));
      unseen_key_ += kWarpSize * step;
    }
    const int lane = __ffs(wanted_) - 1;
    wanted_ &= wanted_ - 1;
    return unseen_key_ - (kWarpSize - lane) * step;
  }

  // Picks the next tile, and starts to read the page number of one of its keys in each lane.
  KEEL_DEVICE void look_ahead() {
    ahead_ = {next_tile(), {}};
    if (ahead_.first_key == kNoKey) return;
    ahead_.place = place_of<Program>(
        arguments_.program, sequence_,
        op::min(ahead_.first_key + lane_index() % kDecodeTile, sequence_.keys - 1));
  }

  // Starts to copy a tile, if one is left. It always commits one group of copies.
  KEEL_DEVICE bool fetch(int stage) {
    const bool has_tile = ahead_.first_key != kNoKey;
    if (has_tile) {
      const int key = ahead_.first_key + lane_index() % kDecodeTile;
      const bool exists =
          key < sequence_.keys && has_page<Program>(arguments_.program, ahead_.place, is_faulty_);
      if (lane_index() < kDecodeTile) {
        storage_.keys[warp_][stage][lane_index()] = exists ? key : kNoKey;
      }
      const int page = exists ? int(ahead_.place.page.low) : kNoPage;
      const u32 slot = ahead_.place.slot;
      // Loads return in order, so a page number asked for after the copies would wait for them.
      look_ahead();
      copy_tile(storage_.warps[warp_].stages[stage], page, slot);
    }
    commit_copies();
    return has_tile;
  }

  // Lane i says where row i is. Eight lanes copy a row, a line at a time, or write zeros.
  KEEL_DEVICE void copy_tile(Stage& target, int lane_page, u32 lane_slot) const {
    const int chunk = lane_index() % kLineChunks;
#pragma unroll
    for (int first = 0; first < kDecodeTile; first += kWarpSize / kLineChunks) {
      const int row = first + lane_index() / kLineChunks;
      const int page = __shfl_sync(kAllLanes, lane_page, row);
      const u32 slot = __shfl_sync(kAllLanes, lane_slot, row);
      const auto copy_row = [&](auto& tile, const StridedTensor& from, int columns) {
        constexpr int kChunkElements = sizeof(uint4) / sizeof(CacheElement);
        const auto* source = static_cast<const CacheElement*>(from.data) +
                             u32(op::max(page, 0)) * from.strides[0] + key_head_ * from.strides[1] +
                             slot * from.strides[2];
        if (tile.kChunks < kLineChunks && chunk >= tile.kChunks) return;
#pragma unroll
        for (int line = 0; line < ceil_div(tile.kChunks, kLineChunks); ++line) {
          const int column = (line * kLineChunks + chunk) * kChunkElements;
          start_copy<16>(page != kNoPage && column < columns,
                         shared_address(&tile.in_line(row, line, chunk)), source + column);
        }
      };
      copy_row(target.keys, arguments_.key, arguments_.head_dim);
      copy_row(target.values, arguments_.value, results_.value_dim);
    }
  }

  KEEL_DEVICE void attend(const DecodeRow (&rows)[2], const float (&scales)[2], int stage) {
    Stage& tiles = storage_.warps[warp_].stages[stage];
    Scores scores = {};
    Products::score(scores, storage_.queries, tiles.keys);
    modify(scores, rows, scales, storage_.keys[warp_][stage]);
    Products::accumulate(sums_, weigh(scores), tiles.values);
  }

  KEEL_DEVICE void modify(Scores& scores, const DecodeRow (&rows)[2], const float (&scales)[2],
                          const int (&keys)[kDecodeTile]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const DecodeRow& row = rows[i / 2 % 2];
      const Interval seen = keys_seen_by<true>(sequence_, band(), row.query);
      const int key = keys[i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
      const LonePair pair{arguments_.program, row.batch, row.head, sequence_.position(row.query),
                          op::max(key, 0)};
      float& score = scores[i / 4][i % 4];
      score = Program::score(pair, __fmul_rn(score, scales[i / 2 % 2]));
      if (!(Program::keep(pair) & (key >= seen.first) & (key < seen.end))) score = -kInfinity;
    }
  }

  // Advances the softmax and rescales the sums. Returns the weights as a left operand.
  KEEL_DEVICE uint4 weigh(const Scores& scores) {
    u32 weights[2][2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      PartialSoftmax& softmax = softmaxes_[row];
      float max = softmax.max;
#pragma unroll
      for (int i = 0; i < 4; ++i) max = fmaxf(max, scores[i / 2][2 * row + i % 2]);
      max = max_lanes<4>(max);
      const float rescale = relative_weight(softmax.max, max);
      softmax = {max, softmax.sum * rescale};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float low = relative_weight(scores[half][2 * row], max);
        const float high = relative_weight(scores[half][2 * row + 1], max);
        softmax.sum += low + high;
        weights[half][row] = Products::Factor::pack(low, high);
      }
#pragma unroll
      for (auto& sums : sums_) {
        sums[2 * row] *= rescale;
        sums[2 * row + 1] *= rescale;
      }
    }
    return {weights[0][0], weights[0][1], weights[1][0], weights[1][1]};
  }

  // The warp's result takes the place of its stages, whose copies have all landed.
  KEEL_DEVICE void publish() {
    WarpResult& result = storage_.warps[warp_].result;
    const bool is_faulty = __any_sync(kAllLanes, is_faulty_) != 0;
    const float unit = cache_unit(sequences().value_scales);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_index() / 4 + 8 * half;
      const float sum = is_faulty ? kNaN : sum_lanes<4>(softmaxes_[half].sum);
      if (lane_index() % 4 == 0) result.softmaxes[row] = {softmaxes_[half].max, sum};
#pragma unroll
      for (int i = 0; i < kValueWidth / 4; ++i) {
        result.sums[row][Products::value_column(i / 2, lane_index() % 4 * 2 + i % 2)] =
            sums_[i / 2][2 * half + i % 2] * unit;
      }
    }
  }

  KEEL_DEVICE void merge_warps() const {
#pragma unroll 1
    for (int index = warp_; index < rows_; index += kRings.warps) {
      const DecodeRow row = row_at(index);
#pragma unroll
      for (int first = 0; first < kValueWidth; first += kWarpSize) {
        const int column = first + lane_index();
        if (column >= results_.value_dim) break;
        const PartialOutput total = merge<kRings.warps>(kRings.warps, [&](int warp) {
          const WarpResult& result = storage_.warps[warp].result;
          return PartialOutput{result.softmaxes[index], result.sums[index][column]};
        });
        write_split<Element>(results_, row, split_, column, total);
      }
    }
  }

  KEEL_DEVICE const SequenceArguments& sequences() const { return arguments_.program.sequences; }
  KEEL_DEVICE Band band() const { return sequences().band; }

  const DecodeArguments& arguments_;
  const DecodeResults& results_;
  Storage& storage_ = shared_storage<Storage>();
  const int warp_ = warp_index();

  int key_head_;
  int split_;
  int first_row_;
  int rows_;
  DecodeSequence sequence_;
  bool is_faulty_;  // For its length, or for a page that this lane has met.

  int unseen_key_;  // The first of the warp's tiles that range analysis has yet to judge.
  u32 wanted_ = 0;  // The tiles of the last round that are still to be fetched.

  // The next tile to fetch.
  struct {
    int first_key;
    Place place;
  } ahead_;

  PartialSoftmax softmaxes_[2] = {{-kInfinity, 0}, {-kInfinity, 0}};  // Sums of this lane's keys.
  float sums_[kValueWidth / 8][4] = {};
};

}  // namespace keel::attention::cuda
