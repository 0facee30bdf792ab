// Decoding from a latent cache, whose values are the first columns of its keys. A tile of keys is
// read once, and serves both products.
//
// The output is too wide for one warpgroup's registers, so a tile is cut into two ranges of
// columns:
//
//   scorer   S = Q K^T and the softmax, then O += P V for the values in the tail
//   loader   O += P V for the front, one tile late and so under the next softmax, then the copies
//
// They meet twice for each tile: once the scorer has started S, and once it is done with the tile.
// The front lives a tile longer than the tail, so it has a third stage. The scorer makes room for
// that by holding the front of Q in its registers.
#pragma once

#include "attention/cuda/kernels/decode_task.cuh"
#include "attention/cuda/kernels/softmax.cuh"
#include "device/barrier.cuh"
#include "device/memory.cuh"
#include "device/tma.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

using namespace cuda;

template <class Operands, class Program>
class LatentDecoder {
 public:
  KEEL_DEVICE explicit LatentDecoder(const LatentArguments& arguments) : latent_(arguments) {}

  KEEL_DEVICE void run() {
    admit_next_kernel();
    if (threadIdx.x < kFronts) shared_.arrivals[threadIdx.x].init(kWarpsPerGroup);
    __syncthreads();
    if (is_scorer()) {
      score_tiles();
    } else {
      load_tiles();
    }
    __syncthreads();
    write_rows();
  }

 private:
  static constexpr int kTile = kLatentTile;
  static constexpr int kWidth = Operands::kQkWidth;
  static constexpr int kValueWidth = Operands::kValueWidth;
  static constexpr int kTailValues = 128;
  static constexpr int kFront = kValueWidth - kTailValues;
  static constexpr int kFronts = 3;  // Stages.
  static constexpr int kTails = 2;
  static constexpr int kLanesPerRow = kPanelColumns / kChunkColumns;
  static constexpr int kRowsAtOnce = kWarpgroupSize / kLanesPerRow;
  static constexpr int kRuns = kTile / kRowsAtOnce;

  using Element = typename Operands::Element;
  using Front = SharedTile<kTile, kFront>;
  using Tail = SharedTile<kTile, kWidth - kFront>;
  using Scores = Accumulator<kTile>;
  using Weights = Fragment<kTile>;

  struct Shared {
    union {
      struct {
        Front fronts[kFronts];
        Tail tails[kTails];
      };
      float sums[kTile][kValueWidth + 8];  // Padded against bank conflicts.
    };
    Tail queries;
    // A thread of the loader holds the same rows as its twin in the scorer.
    uint4 weights[Weights::kSteps][kWarpgroupSize];
    float2 factors[kWarpgroupSize];
    PartialSoftmax softmaxes[kTile];
    // These three go with the fronts.
    int keys[kFronts][kTile];  // Each row's number, or kNoKey.
    int first_keys[kFronts];   // kNoKey after the last tile.
    Barrier arrivals[kFronts];
  };
  static_assert(sizeof(Shared) <= kLatentSharedBytes && kValueWidth <= kWidth);

  // Eight lanes of the loader copy one row of each run. Lane i of them looks up that of run i % 4.
  struct Ahead {
    int first_key;
    Place place;
  };

  KEEL_DEVICE void score_tiles() {
    auto queries = load_queries();
    const DecodeRow rows[2] = {task_.row_at(first_row()), task_.row_at(first_row() + 8)};
    OnlineSoftmax<false> softmax(1);
    Accumulator<kTailValues> sums{};
#pragma unroll 1
    for (u32 use = 0;; ++use) {
      const int stage = use % kFronts;
      const Tail& tail = shared_.tails[use % kTails];
      shared_.arrivals[stage].wait(use / kFronts % 2);
      fence_async_proxy();  // The tensor cores see what cp.async has written only after it.
      const int first_key = warp_uniform(shared_.first_keys[stage]);
      if (first_key == kNoKey) break;
      Scores scores;
      start_product<Element>(scores, rows_of(shared_.queries), rows_of(tail));
      start_adding_product<Element>(scores, queries, rows_of(shared_.fronts[stage]));
      start_barrier().sync();
      const int (&keys)[kTile] = shared_.keys[stage];
      const bool has_holes =
          __any_sync(kAllLanes, (keys[lane_index()] | keys[kWarpSize + lane_index()]) < 0);
      finish<0>(scores);

      modify(scores, rows, first_key, has_holes, keys);
      const auto rescale = softmax.observe(scores);
      if (rescale.needed) sums.scale_rows(rescale.factors[0], rescale.factors[1]);
      softmax.add(softmax.exponentiate(scores));
      Weights weights = narrow<Element>(scores);
#pragma unroll
      for (int i = 0; i < weights.kSteps; ++i) {
        const u32* pairs = weights.pairs + 4 * i;
        shared_.weights[i][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
      shared_.factors[thread()] = {rescale.factors[0], rescale.factors[1]};
      start_adding_product<Element>(sums, weights, columns_of(tail));
      finish<0>(sums);
      end_barrier().arrive();
    }
    start_barrier().sync();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 own = softmax.partial(half);
      if (lane_index() % 4 == 0) shared_.softmaxes[first_row() + 8 * half] = {own.x, own.y};
    }
    is_faulty_ = end_barrier().any(false);
    publish(sums, kFront);
  }

  KEEL_DEVICE void load_tiles() {
    bool is_faulty = task_.sequence.keys == kFaulty;
    Ahead ahead = look_ahead();
#pragma unroll 1
    for (u32 use = 0; use < kTails; ++use) fetch(ahead, use, is_faulty);
    Accumulator<kFront / 2> left{}, right{};
    start_barrier().sync();
#pragma unroll 1
    for (u32 use = 0; warp_uniform(shared_.first_keys[use % kFronts]) != kNoKey; ++use) {
      end_barrier().sync();
      fetch(ahead, use + kTails, is_faulty);
      Weights weights;
#pragma unroll
      for (int i = 0; i < weights.kSteps; ++i) {
        const auto [a, b, c, d] = shared_.weights[i][thread()];
        u32* pairs = weights.pairs + 4 * i;
        pairs[0] = a, pairs[1] = b, pairs[2] = c, pairs[3] = d;
      }
      const float2 factors = shared_.factors[thread()];
      if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) {
        left.scale_rows(factors.x, factors.y);
        right.scale_rows(factors.x, factors.y);
      }
      const Front& front = shared_.fronts[use % kFronts];
      start_barrier().sync();
      start_adding_product<Element>(left, weights, columns_of(front));
      start_adding_product<Element>(right, weights, columns_of(front, kFront / 2));
      finish<0>(left, right);
    }
    is_faulty_ = end_barrier().any(is_faulty);
    publish(left, 0);
    publish(right, kFront / 2);
  }

  // Their front passes through the last stage, which is not needed before the first tile ends.
  KEEL_DEVICE Fragment<kFront> load_queries() {
    const Front& front = shared_.fronts[kFronts - 1];
#pragma unroll 1
    for (int i = 0; i < kRuns; ++i) {
      const int row = copied_row(i);
      const auto* source = &task_.row_at(row).template element<u16>(arguments_.query, 0);
      copy_row(front, shared_.queries, row, row < task_.rows, source);
    }
    commit_copies();
    await_copies<0>();
    fence_async_proxy();
    NamedBarrier{3, kWarpgroupSize}.sync();
    return load_fragment(front, thread() / kWarpSize * kWarpRows);
  }

  // This thread's chunk of each panel, or zeros.
  KEEL_DEVICE void copy_row(const Front& front, const Tail& tail, int row, bool exists,
                            const u16* source) const {
    const int own = thread() % kLanesPerRow * kChunkColumns;
#pragma unroll
    for (int panel = 0; panel < kWidth / kPanelColumns; ++panel) {
      const bool is_front = panel < front.kPanels;
      const u32 target = (is_front ? front.address(row, own) : tail.address(row, own)) +
                         (is_front ? panel : panel - front.kPanels) * sizeof(front.panels[0]);
      const int column = panel * kPanelColumns + own;
      start_copy<16>(exists & (column < arguments_.head_dim), target, source + column);
    }
  }

  // Picks the next tile, and starts to read its page numbers.
  KEEL_DEVICE Ahead look_ahead() {
    Ahead ahead{task_.next_tile(), {}};
    if (ahead.first_key == kNoKey) return ahead;
    const int key = op::min(ahead.first_key + looked_up_row(), task_.sequence.keys - 1);
    ahead.place = place_of<Program>(arguments_.program, task_.sequence, key);
    return ahead;
  }

  // Starts to copy the tile ahead, and looks for the next.
  KEEL_DEVICE void fetch(Ahead& ahead, u32 use, bool& is_faulty) {
    const Ahead tile = ahead;
    const int stage = use % kFronts;
    Barrier& arrival = shared_.arrivals[stage];
    if (thread() == 0) shared_.first_keys[stage] = tile.first_key;
    u32 bytes = 0;
    if (tile.first_key != kNoKey) {
      const bool has_boxes = is_whole_boxes(tile);
      if (has_boxes) bytes = load_boxes(tile, use);
      // Loads return in order, so page numbers asked for after the rows would wait for them.
      ahead = look_ahead();
      if (!has_boxes) copy_rows(tile, use, is_faulty);
    }
    __syncwarp();
    if (elect_one()) arrival.arrive_expecting(bytes);
  }

  // If there are boxes, the rows of a run lie in one page, so all the warps agree on this.
  KEEL_DEVICE bool is_whole_boxes(const Ahead& tile) const {
    const PageTable& table = arguments_.program.sequences.page_table;
    const bool has_pages = !Program::kPaged || __all_sync(kAllLanes, tile.place.is_in(table));
    return has_pages & (latent_.box_rows > 0) & (tile.first_key + kTile <= task_.sequence.keys);
  }

  // By TMA. Each warp loads the box that starts with one run, if any does, and returns the bytes.
  KEEL_DEVICE u32 load_boxes(const Ahead& tile, u32 use) const {
    static_assert(kRuns == kWarpsPerGroup && kRowsAtOnce == kFewestLatentBoxRows);
    const int stage = use % kFronts;
    if (thread() < kTile) shared_.keys[stage][thread()] = tile.first_key + thread();
    const int run = warp_index() % kWarpsPerGroup;
    const int first_row = run * kRowsAtOnce;
    if ((first_row & (latent_.box_rows - 1)) != 0) return 0;
    RowIndex from{__shfl_sync(kAllLanes, int(tile.place.page.low), run), task_.key_head,
                  __shfl_sync(kAllLanes, int(tile.place.slot) - copied_row(0), run), kFront};
    in_one_lane([&] {
      load_rows(shared_.tails[use % kTails], first_row, latent_.key, from, shared_.arrivals[stage]);
      from.first_column = 0;
      load_rows(shared_.fronts[stage], first_row, latent_.key, from, shared_.arrivals[stage]);
    });
    return latent_.box_rows * kWidth * sizeof(Element);
  }

  // By cp.async, which takes any page size and any holes, but stalls until much has arrived.
  KEEL_DEVICE void copy_rows(const Ahead& tile, u32 use, bool& is_faulty) const {
    const int stage = use % kFronts;
    const int key = tile.first_key + looked_up_row();
    const auto [page, slot] = tile.place;
    const bool exists =
        key < task_.sequence.keys && has_page<Program>(arguments_.program, tile.place, is_faulty);
    if (thread() % kLanesPerRow < kRuns)
      shared_.keys[stage][looked_up_row()] = exists ? key : kNoKey;
    const u64 own = exists ? u64(row_of<u16>(arguments_.key, page.low, task_.key_head, slot)) : 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const u64 start = __shfl_sync(kAllLanes, own, run, kLanesPerRow);
      copy_row(shared_.fronts[stage], shared_.tails[use % kTails], copied_row(run), start != 0,
               // NOLINTNEXTLINE(performance-no-int-to-ptr): the address has come through a shuffle.
               reinterpret_cast<const u16*>(start));
    }
    shared_.arrivals[stage].expect_copies();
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

  // The sums take the place of the stages, which the last meeting has shown to be free.
  template <int kColumns>
  KEEL_DEVICE void publish(const Accumulator<kColumns>& sums, int first_column) {
#pragma unroll
    for (int i = 0; i < sums.kSize; i += 2) {
      float* row = shared_.sums[first_row() + sums.row_offset(i)];
      const int column = first_column + sums.first_column() + sums.column_offset(i);
      reinterpret_cast<float2&>(row[column]) = {sums[i], sums[i + 1]};
    }
  }

  KEEL_DEVICE void write_rows() const {
    const DecodeResults& results = arguments_.results;
    const auto softmax_of = [&](int index) -> PartialSoftmax {
      return {shared_.softmaxes[index].max, is_faulty_ ? kNaN : shared_.softmaxes[index].sum};
    };
    if (threadIdx.x < task_.rows) {
      const DecodeRow row = task_.row_at(threadIdx.x);
      if (results.splits == 1) {
        write_lse(results, row, softmax_of(threadIdx.x));
      } else {
        results.softmaxes[row.part(results, task_.split)] = softmax_of(threadIdx.x);
      }
    }
#pragma unroll 1
    for (int index = warp_index(); index < task_.rows; index += kLatentThreads / kWarpSize) {
      const DecodeRow row = task_.row_at(index);
      const auto for_each_column = [&](auto write) {
#pragma unroll
        for (int first = 0; first < kValueWidth; first += kWarpSize) {
          const int column = first + lane_index();
          const float sum = shared_.sums[index][column];
          if (column < results.value_dim) write(column, sum);
        }
      };
      if (results.splits == 1) {
        const float total = softmax_of(index).sum;
        const float factor = 1 / total;
        for_each_column([&](int column, float sum) {
          row.element<Element>(results.output, column) =
              round_to<Element>(total == 0 ? 0 : sum * factor);
        });
      } else {
        float* part = results.sums + row.part(results, task_.split) * results.value_dim;
        for_each_column([&](int column, float sum) { part[column] = sum; });
      }
    }
  }

  KEEL_DEVICE static bool is_scorer() { return warp_index() < kWarpsPerGroup; }
  KEEL_DEVICE static int thread() { return threadIdx.x % kWarpgroupSize; }
  KEEL_DEVICE static int copied_row(int i) { return i * kRowsAtOnce + thread() / kLanesPerRow; }
  KEEL_DEVICE static int looked_up_row() { return copied_row(thread() % kRuns); }
  KEEL_DEVICE static int first_row() {
    return thread() / kWarpSize * kWarpRows + Scores::first_row();
  }

  KEEL_DEVICE static NamedBarrier start_barrier() { return {1, kLatentThreads}; }
  KEEL_DEVICE static NamedBarrier end_barrier() { return {2, kLatentThreads}; }

  const LatentArguments& latent_;
  const DecodeArguments& arguments_ = latent_.decode;
  Shared& shared_ = shared_storage<Shared>();
  DecodeTask<Program, kTile, 1> task_{arguments_, 0};
  bool is_faulty_ = false;  // For its length, or for a page.
};

}  // namespace keel::attention::sm90
