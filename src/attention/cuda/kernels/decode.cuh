// Attention for a few queries, which is bound by reading the keys and values once.
//
// Each warp of a block is a hand of its DecodeTask, and a pipeline of its own: it copies its tiles
// into a ring of stages, and multiplies the oldest. The warps meet twice, once the queries are in
// shared memory and once their results are.
#pragma once

#include "attention/cuda/kernels/decode_products.cuh"
#include "attention/cuda/kernels/decode_task.cuh"

namespace keel::attention::cuda {

inline constexpr int kNoPage = -1;

template <class Operands, DecodeRings kRings, class Program>
class Decoder {
 public:
  KEEL_DEVICE explicit Decoder(const DecodeArguments& arguments)
      : arguments_(arguments), results_(arguments.results) {}

  KEEL_DEVICE void run() {
    admit_next_kernel();
    if (Program::kPacked && task_.rows <= 0) return;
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

    const DecodeRow rows[2] = {task_.row_at(lane_index() / 4), task_.row_at(lane_index() / 4 + 8)};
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

  KEEL_DEVICE void load_queries() {
    constexpr int kRowChunks = kQkWidth / kChunkColumns;
#pragma unroll
    for (int first = 0; first < kDecodeTile * kRowChunks; first += kRings.threads()) {
      const int row = (first + threadIdx.x) / kRowChunks;
      const int chunk = (first + threadIdx.x) % kRowChunks;
      uint4 elements{};
      if (row < task_.rows && chunk * kChunkColumns < arguments_.head_dim) {
        const u16* source =
            &task_.row_at(row).template element<u16>(arguments_.query, chunk * kChunkColumns);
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
      const Element* source = &task_.row_at(row).template element<Element>(arguments_.query, 0);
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
      return scale_at(scales, task_.sequence.number, task_.key_head) * kHalfUnit<CacheElement>;
    }
    return 1;
  }

  // Picks the next tile, and starts to read the page number of one of its keys in each lane.
  KEEL_DEVICE void look_ahead() {
    ahead_ = {task_.next_tile(), {}};
    if (ahead_.first_key == kNoKey) return;
    ahead_.place = place_of<Program>(
        arguments_.program, task_.sequence,
        op::min(ahead_.first_key + lane_index() % kDecodeTile, task_.sequence.keys - 1));
  }

  // Starts to copy a tile, if one is left. It always commits one group of copies.
  KEEL_DEVICE bool fetch(int stage) {
    const bool has_tile = ahead_.first_key != kNoKey;
    if (has_tile) {
      const int key = ahead_.first_key + lane_index() % kDecodeTile;
      const bool exists = key < task_.sequence.keys &&
                          has_page<Program>(arguments_.program, ahead_.place, is_faulty_);
      if (lane_index() < kDecodeTile) {
        storage_.keys[warp_][stage][lane_index()] = exists ? key : kNoKey;
      }
      const int page = exists ? int(ahead_.place.page.low) : kNoPage;
      const u32 slot = ahead_.place.slot;
      // Loads return in order, so a page number asked for after the copies would wait for them.
      look_ahead();
      Stage& tiles = storage_.warps[warp_].stages[stage];
      copy_tile(tiles.keys, arguments_.key, arguments_.head_dim, page, slot);
      copy_tile(tiles.values, arguments_.value, results_.value_dim, page, slot);
    }
    commit_copies();
    return has_tile;
  }

  // Lane i says where row i is. Eight lanes copy a row, a line at a time, or write zeros.
  KEEL_DEVICE void copy_tile(auto& tile, const StridedTensor& from, int columns, int page,
                             u32 slot) const {
    constexpr int kChunkElements = sizeof(uint4) / sizeof(CacheElement);
    const int chunk = lane_index() % kLineChunks;
    const u64 own_start =
        page == kNoPage ? 0 : u64(row_of<CacheElement>(from, u32(page), task_.key_head, slot));
#pragma unroll
    for (int first = 0; first < kDecodeTile; first += kWarpSize / kLineChunks) {
      const int row = first + lane_index() / kLineChunks;
      const u64 start = __shfl_sync(kAllLanes, own_start, row);
      if (tile.kChunks < kLineChunks && chunk >= tile.kChunks) continue;
#pragma unroll
      for (int line = 0; line < ceil_div(tile.kChunks, kLineChunks); ++line) {
        const int column = (line * kLineChunks + chunk) * kChunkElements;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the address has come through a shuffle.
        const auto* source = reinterpret_cast<const CacheElement*>(start) + column;
        start_copy<16>((start != 0) & (column < columns),
                       shared_address(&tile.in_line(row, line, chunk)), source);
      }
    }
  }

  KEEL_DEVICE void attend(const DecodeRow (&rows)[2], const float (&scales)[2], int stage) {
    Stage& tiles = storage_.warps[warp_].stages[stage];
    Scores products = {};
    Products::score(products, storage_.queries, tiles.keys);
    uint2 weights[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && task_.rows <= kDecodeTile / 2) break;
      weights[half] = weigh(modify(products, half, rows[half], scales[half], stage), half);
    }
    Products::accumulate(sums_, {weights[0].x, weights[1].x, weights[0].y, weights[1].y},
                         tiles.values);
  }

  // This lane's four of a row in the upper or the lower half of the tile.
  struct RowScores {
    float values[4];
  };

  KEEL_DEVICE RowScores modify(const Scores& products, int half, const DecodeRow& row, float scale,
                               int stage) const {
    const Interval seen = task_.keys_of(row);
    RowScores scores;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = storage_.keys[warp_][stage][i / 2 * 8 + lane_index() % 4 * 2 + i % 2];
      const float scaled = __fmul_rn(products[i / 2][2 * half + i % 2], scale);
      const float score = task_.score_of(row, op::max(key, 0), scaled);
      scores.values[i] = (key < seen.first) | (key >= seen.end) ? -kInfinity : score;
    }
    return scores;
  }

  // Advances the row's softmax and rescales its sums. Returns its weights in two pairs.
  KEEL_DEVICE uint2 weigh(const RowScores& scores, int half) {
    PartialSoftmax& softmax = softmaxes_[half];
    float max = softmax.max;
#pragma unroll
    for (const float score : scores.values) max = fmaxf(max, score);
    if (__any_sync(kAllLanes, max > softmax.max)) {
      max = max_lanes<4>(max);
      const float rescale = relative_weight(softmax.max, max);
      softmax = {max, softmax.sum * rescale};
#pragma unroll
      for (auto& sums : sums_) {
        sums[2 * half] *= rescale;
        sums[2 * half + 1] *= rescale;
      }
    }
    const auto pair = [&](int first) {
      const float low = relative_weight(scores.values[first], max);
      const float high = relative_weight(scores.values[first + 1], max);
      softmax.sum += low + high;
      return Products::Factor::pack(low, high);
    };
    return {pair(0), pair(2)};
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
    for (int index = warp_; index < task_.rows; index += kRings.warps) {
      const DecodeRow row = task_.row_at(index);
#pragma unroll
      for (int first = 0; first < kValueWidth; first += kWarpSize) {
        const int column = first + lane_index();
        if (column >= results_.value_dim) break;
        const PartialOutput total = merge<kRings.warps>(kRings.warps, [&](int warp) {
          const WarpResult& result = storage_.warps[warp].result;
          return PartialOutput{result.softmaxes[index], result.sums[index][column]};
        });
        write_split<Element>(results_, row, task_.split, column, total);
      }
    }
  }

  KEEL_DEVICE const SequenceArguments& sequences() const { return arguments_.program.sequences; }

  const DecodeArguments& arguments_;
  const DecodeResults& results_;
  Storage& storage_ = shared_storage<Storage>();
  const int warp_ = warp_index();

  DecodeTask<Program, kDecodeTile, kRings.warps> task_{arguments_, warp_};
  bool is_faulty_ = task_.sequence.keys == kFaulty;  // Or for a page that this lane has met.

  // The next tile to fetch.
  struct {
    int first_key;
    Place place;
  } ahead_;

  PartialSoftmax softmaxes_[2] = {{-kInfinity, 0}, {-kInfinity, 0}};  // Sums of this lane's keys.
  float sums_[kValueWidth / 8][4] = {};
};

}  // namespace keel::attention::cuda
