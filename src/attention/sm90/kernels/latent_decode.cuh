// Decoding from a latent cache, whose values are the first columns of its keys. A tile of keys is
// read once, and serves both products.
//
// The output is too wide for one warpgroup's registers, so each of two sums half of its columns:
//
//   scorer   S = Q K^T and the softmax, then O += P V for the first half
//   loader   copies the next tile meanwhile, then O += P V for the second half
//
// They meet twice for each tile: once it has arrived, and once the scorer has published its
// weights.
#pragma once

#include "attention/cuda/kernels/decode_task.cuh"
#include "attention/cuda/kernels/softmax.cuh"
#include "device/barrier.cuh"
#include "device/memory.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

using namespace cuda;

template <class Operands, class Program>
class LatentDecoder {
 public:
  KEEL_DEVICE explicit LatentDecoder(const DecodeArguments& arguments) : arguments_(arguments) {}

  KEEL_DEVICE void run() {
    admit_next_kernel();
    if (is_scorer()) {
      score_tiles();
    } else {
      load_tiles();
    }
    write_rows();
  }

 private:
  static constexpr int kTile = kLatentTile;
  static constexpr int kWidth = Operands::kQkWidth;
  static constexpr int kHalf = Operands::kValueWidth / 2;
  static constexpr int kGroupThreads = kLatentThreads / 2;
  static constexpr int kLanesPerRow = kPanelColumns / kChunkColumns;
  static constexpr int kRowsAtOnce = kGroupThreads / kLanesPerRow;

  using Element = typename Operands::Element;
  using Rows = SharedTile<kTile, kWidth>;
  using Scores = Accumulator<kTile>;
  using Weights = Fragment<kTile>;
  using Sums = Accumulator<kHalf>;

  struct Shared {
    Rows queries;
    union {
      Rows stages[2];
      float sums[kTile][2 * kHalf + 8];  // Padded against bank conflicts.
    };
    // A thread of the loader holds the same rows as its twin in the scorer.
    uint4 weights[Weights::kSteps][kGroupThreads];
    float2 factors[kGroupThreads];
    int keys[2][kTile];  // Each row's number, or kNoKey.
    int first_keys[2];   // kNoKey after the last tile.
    PartialSoftmax softmaxes[kTile];
  };
  static_assert(sizeof(Shared) <= kLatentSharedBytes && 2 * kHalf <= kWidth);

  // The places of the rows that a thread of the loader copies.
  struct Ahead {
    int first_key;
    Place places[kTile / kRowsAtOnce];
  };

  KEEL_DEVICE void score_tiles() {
    load_queries();
    const DecodeRow rows[2] = {task_.row_at(first_row()), task_.row_at(first_row() + 8)};
    OnlineSoftmax<false> softmax(1);
    Sums sums{};
#pragma unroll 1
    for (int stage = 0;; stage ^= 1) {
      const bool has_holes = meet_at_tile(false);
      const int first_key = warp_uniform(shared_.first_keys[stage]);
      if (first_key == kNoKey) break;
      Scores scores;
      start_product<Element>(scores, rows_of(shared_.queries), rows_of(shared_.stages[stage]));
      finish<0>(scores);
      modify(scores, rows, first_key, has_holes, shared_.keys[stage]);
      const auto rescale = softmax.observe(scores);
      softmax.add(softmax.exponentiate(scores));

      Weights weights = narrow<Element>(scores);
#pragma unroll
      for (int i = 0; i < weights.kSteps; ++i) {
        const u32* pairs = weights.pairs + 4 * i;
        shared_.weights[i][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
      const float2 factors{rescale.factors[0], rescale.factors[1]};
      shared_.factors[thread()] = factors;
      weights_barrier().arrive();
      accumulate(sums, weights, factors, stage);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 own = softmax.partial(half);
      if (lane_index() % 4 == 0) shared_.softmaxes[first_row() + 8 * half] = {own.x, own.y};
    }
    publish(sums, false);
  }

  KEEL_DEVICE void load_tiles() {
    bool is_faulty = task_.sequence.keys == kFaulty;
    Ahead ahead = look_ahead();
    bool has_holes = fetch(ahead, 0, is_faulty);
    load_queries();
    Sums sums{};
#pragma unroll 1
    for (int stage = 0;; stage ^= 1) {
      await_copies<0>();
      meet_at_tile(has_holes);
      if (warp_uniform(shared_.first_keys[stage]) == kNoKey) break;
      has_holes = fetch(ahead, stage ^ 1, is_faulty);

      weights_barrier().sync();
      Weights weights;
#pragma unroll
      for (int i = 0; i < weights.kSteps; ++i) {
        const auto [a, b, c, d] = shared_.weights[i][thread()];
        u32* pairs = weights.pairs + 4 * i;
        pairs[0] = a, pairs[1] = b, pairs[2] = c, pairs[3] = d;
      }
      accumulate(sums, weights, shared_.factors[thread()], stage);
    }
    publish(sums, is_faulty);
  }

  // Returns whether anyone has `news`. The tensor cores see what threads wrote only after a fence.
  KEEL_DEVICE static bool meet_at_tile(bool news) {
    fence_async_proxy();
    return tile_barrier().any(news);
  }

  KEEL_DEVICE void load_queries() {
    const int column = threadIdx.x % kLanesPerRow * kChunkColumns;
#pragma unroll 1
    for (int row = threadIdx.x / kLanesPerRow; row < kTile; row += 2 * kRowsAtOnce) {
      const auto* source = &task_.row_at(row).template element<u16>(arguments_.query, column);
      copy_row(shared_.queries, row, row < task_.rows, source);
    }
    commit_copies();
    await_copies<0>();
  }

  // This thread's chunk of each panel, or zeros.
  KEEL_DEVICE void copy_row(const Rows& to, int row, bool exists, const u16* source) const {
    const int column = threadIdx.x % kLanesPerRow * kChunkColumns;
    const u32 target = to.address(row, column);
#pragma unroll
    for (int panel = 0; panel < to.kPanels; ++panel) {
      start_copy<16>(exists & (column + panel * kPanelColumns < arguments_.head_dim),
                     target + panel * kTile * kPanelRowBytes, source + panel * kPanelColumns);
    }
  }

  // Picks the next tile, and starts to read its page numbers.
  KEEL_DEVICE Ahead look_ahead() {
    Ahead ahead{task_.next_tile(), {}};
    if (ahead.first_key == kNoKey) return ahead;
#pragma unroll
    for (int i = 0; i < kTile / kRowsAtOnce; ++i) {
      const int key = op::min(ahead.first_key + copied_row(i), task_.sequence.keys - 1);
      ahead.places[i] = place_of<Program>(arguments_.program, task_.sequence, key);
    }
    return ahead;
  }

  // Starts to copy the tile ahead, and returns whether one of this thread's rows is missing.
  KEEL_DEVICE bool fetch(Ahead& ahead, int stage, bool& is_faulty) {
    const Ahead tile = ahead;
    if (thread() == 0) shared_.first_keys[stage] = tile.first_key;
    if (tile.first_key == kNoKey) return false;
    // Loads return in order, so page numbers asked for after the copies would wait for them.
    ahead = look_ahead();
    bool has_holes = false;
#pragma unroll
    for (int i = 0; i < kTile / kRowsAtOnce; ++i) {
      const int key = tile.first_key + copied_row(i);
      const Place& place = tile.places[i];
      const bool exists =
          key < task_.sequence.keys && has_page<Program>(arguments_.program, place, is_faulty);
      has_holes |= !exists;
      if (thread() % kLanesPerRow == 0) shared_.keys[stage][copied_row(i)] = exists ? key : kNoKey;
      const u16* source =
          row_of<u16>(arguments_.key, exists ? place.page.low : 0, task_.key_head, place.slot);
      copy_row(shared_.stages[stage], copied_row(i), exists,
               source + thread() % kLanesPerRow * kChunkColumns);
    }
    commit_copies();
    return has_holes;
  }

  KEEL_DEVICE void modify(Scores& scores, const DecodeRow (&rows)[2], int first_key, bool has_holes,
                          const int (&keys)[kTile]) const {
    const auto column_of = [](int i) { return Scores::first_column() + Scores::column_offset(i); };
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const int key = op::min(first_key + column_of(i), task_.sequence.keys - 1);
      scores[i] =
          task_.score_of(rows[Scores::which_row(i)], key, __fmul_rn(scores[i], arguments_.scale));
    }
    const Interval seen[2] = {task_.keys_of(rows[0]), task_.keys_of(rows[1])};
    // The second row's query is not the earlier one.
    if (!has_holes && first_key >= seen[1].first && first_key + kTile <= seen[0].end) return;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const auto [first, end] = seen[Scores::which_row(i)];
      const int key = keys[column_of(i)];
      scores[i] = (key >= first) & (key < end) ? scores[i] : -kInfinity;
    }
  }

  KEEL_DEVICE void accumulate(Sums& sums, Weights& weights, float2 factors, int stage) const {
    if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1))
      sums.scale_rows(factors.x, factors.y);
    start_adding_product<Element>(sums, weights, columns_of(shared_.stages[stage], first_column()));
    finish<0>(sums);
  }

  // The sums take the place of the stages, which the last meeting has shown to be free.
  KEEL_DEVICE void publish(const Sums& sums, bool is_faulty) {
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 2) {
      float* row = shared_.sums[first_row() + Sums::row_offset(i)];
      const int column = first_column() + Sums::first_column() + Sums::column_offset(i);
      reinterpret_cast<float2&>(row[column]) = {sums[i], sums[i + 1]};
    }
    is_faulty_ = tile_barrier().any(is_faulty);
  }

  KEEL_DEVICE void write_rows() const {
    const DecodeResults& results = arguments_.results;
#pragma unroll 1
    for (int index = warp_index(); index < task_.rows; index += kLatentThreads / kWarpSize) {
      const DecodeRow row = task_.row_at(index);
      PartialSoftmax softmax = shared_.softmaxes[index];
      if (is_faulty_) softmax.sum = kNaN;
#pragma unroll 4
      for (int column = lane_index(); column < results.value_dim; column += kWarpSize) {
        write_split<Element>(results, row, task_.split, column,
                             {softmax, shared_.sums[index][column]});
      }
    }
  }

  KEEL_DEVICE static bool is_scorer() { return warp_index() < kWarpsPerGroup; }
  KEEL_DEVICE static int thread() { return threadIdx.x % kGroupThreads; }
  KEEL_DEVICE static int copied_row(int i) { return i * kRowsAtOnce + thread() / kLanesPerRow; }
  KEEL_DEVICE static int first_column() { return is_scorer() ? 0 : kHalf; }
  KEEL_DEVICE static int first_row() {
    return thread() / kWarpSize * kWarpRows + Scores::first_row();
  }

  KEEL_DEVICE static NamedBarrier tile_barrier() { return {1, kLatentThreads}; }
  KEEL_DEVICE static NamedBarrier weights_barrier() { return {2, kLatentThreads}; }

  const DecodeArguments& arguments_;
  Shared& shared_ = shared_storage<Shared>();
  DecodeTask<Program, kTile, 1> task_{arguments_, 0};
  bool is_faulty_ = false;  // For its length, or for a page.
};

}  // namespace keel::attention::sm90
