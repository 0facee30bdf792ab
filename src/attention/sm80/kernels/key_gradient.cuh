// The main kernel of the backward pass in 16 bits. A block holds keys and values, and sweeps across
// the queries of all the heads that share them. Each tile has two phases, with a barrier between:
//
//   S^T = K Q^T     dP^T = V dO^T                     P^T and dS^T go to shared memory
//   dV += P^T dO    dK += dS^T Q     dQ += dS K       dQ is added atomically, in float32
//
// Loading operands bounds mma.sync, and a square patch of a product loads the fewest. So each
// product is cut among the warps in its own way, and half of them take dK and the others dV.
#pragma once

#include "attention/sm80/kernels/query_strips.cuh"
#include "attention/sm80/kernels/score_gradients.cuh"

namespace keel::attention::sm80 {

// A matrix cut into a patch for each of `kWarps` warps, or for fewer if it is small. Of the cuts
// that make the most patches, it takes the one that is nearest to square.
template <int kAllRows, int kAllColumns, int kWarps>
struct Patches {
  static constexpr int down(int across) {
    return kWarps / across < kAllRows / kStripRows ? kWarps / across : kAllRows / kStripRows;
  }
  static constexpr int kAcross = [] {
    const auto count = [](int across) { return across * down(across); };
    const auto outline = [](int across) { return kAllRows / down(across) + kAllColumns / across; };
    int best = 1;
    for (int across = 2; across <= kWarps && kAllColumns % (16 * across) == 0; across *= 2) {
      if (count(across) > count(best) || outline(across) < outline(best)) best = across;
    }
    return best;
  }();
  static constexpr int kCount = kAcross * down(kAcross);
  static constexpr int kRows = kAllRows / down(kAcross);
  static constexpr int kColumns = kAllColumns / kAcross;
  static constexpr int kStrips = kRows / kStripRows;

  using Sums = Accumulator<kColumns>[kStrips];

  KEEL_DEVICE static int first_row(u32 patch) { return patch % kCount / kAcross * kRows; }
  KEEL_DEVICE static int first_column(u32 patch) { return patch % kAcross * kColumns; }
};

template <class Operands, Tiling kTiling, Features kFeatures, class Program>
class KeyGradient {
 public:
  KEEL_DEVICE KeyGradient(const BackwardArguments& arguments, u32 item)
      : arguments_(arguments), sweep_(call_, item) {}

  KEEL_DEVICE void run() {
    if (!sweep_.exists) return;
    shared_.held.start_loading(arguments_.inputs, keys_at(call_, sweep_, sweep_.origin));
    visit_tiles(
        call_.program, sweep_, shared_.stages,
        [&](Stage& stage, const Tile& tile) {
          stage.start_loading(arguments_, queries_at(sweep_, tile.corner));
        },
        [&](const Stage& stage, const Tile& tile) {
          if (has_patch<OfScores>()) differentiate_scores(stage, tile);
          __syncthreads();
          add_to_gradients(stage, tile);
        });
    store_sums();
  }

 private:
  static constexpr int kWidth = Operands::kQkWidth;
  static_assert(kWidth == Operands::kValueWidth, "the warps of dK and of dV run the same code");

  using Element = typename Operands::Element;
  using OfScores = Patches<kTiling.held, kTiling.streamed, kTiling.warps>;
  using OfKeys = Patches<kTiling.held, kWidth, kTiling.warps / 2>;
  using OfQueries = Patches<kTiling.streamed, kWidth, kTiling.warps>;
  static_assert(2 * OfKeys::kCount == kTiling.warps);

  using Stage = QueriesAndGradients<SharedRows, Operands, kTiling>;

  struct Shared {
    KeysAndValues<SharedRows, kTiling.held, Operands, kTiling> held;
    Stage stages[kTiling.stages];
    // The sweep's barrier guards these against the next tile.
    SharedSquares<kTiling.held, kTiling.streamed> weights, d_scores;
  };
  static_assert(sizeof(Shared) == half_shared_bytes(Job::kKeyGradient, kTiling, kWidth, kWidth));

  template <class Cut>
  KEEL_DEVICE bool has_patch() const {
    return Cut::kCount == kTiling.warps || warp_ < Cut::kCount;
  }

  KEEL_DEVICE void differentiate_scores(const Stage& stage, const Tile& tile) {
    using Values = Accumulator<OfScores::kColumns>;
    const int key = OfScores::first_row(warp_);
    const int query = OfScores::first_column(warp_);
    typename OfScores::Sums products{};
    add_product<Element, kWidth>(products, shared_.held.keys.rows_as_left(key),
                                 stage.queries.rows_as_right(query));

    const Pairs<Program, OfScores::kColumns, true> pairs(call_, sweep_.sequence, tile, key, query);
    const Statistics* statistics = stage.statistics + query + Values::first_column();
    auto gradients = score_gradients<Element, kFeatures.drops>(
        call_, pairs, products,
        [=](int /*strip*/, int i) { return statistics[Values::column_offset(i)]; });
    Fragment<OfScores::kColumns> weights[OfScores::kStrips];
#pragma unroll
    for (int strip = 0; strip < OfScores::kStrips; ++strip) weights[strip] = gradients.weigh(strip);

    typename OfScores::Sums d_weights{};
    add_product<Element, kWidth>(d_weights, shared_.held.values.rows_as_left(key),
                                 stage.d_outputs.rows_as_right(query));
#pragma unroll
    for (int strip = 0; strip < OfScores::kStrips; ++strip) {
      const int row = key + strip * kStripRows;
      shared_.weights.store(row, query, weights[strip]);
      shared_.d_scores.store(row, query, gradients.chain(strip, d_weights[strip]));
    }
  }

  KEEL_DEVICE void add_to_gradients(const Stage& stage, const Tile& tile) {
    const auto& factors = sums_keys() ? shared_.d_scores : shared_.weights;
    const auto& rows = sums_keys() ? stage.queries : stage.d_outputs;
    const auto left = factors.rows_as_left(OfKeys::first_row(warp_));
    const auto right =
        rows.template columns_as_right<OfKeys::kColumns>(OfKeys::first_column(warp_));
    if constexpr (kFeatures.deterministic) {
      add_product<Element, kTiling.streamed>(sums_, left, right);
    } else {
      const int query = OfQueries::first_row(warp_);
      const int column = OfQueries::first_column(warp_);
      typename OfQueries::Sums d_query{};
      add_product<Element, kTiling.held>(
          d_query, shared_.d_scores.columns_as_left(query),
          shared_.held.keys.template columns_as_right<OfQueries::kColumns>(column));

      // In one burst, the additions would hold up the loads behind them.
      const QuerySums<kWidth, Program::kPacked> to(arguments_, sweep_.sequence, tile.corner.head,
                                                   tile.corner.query + query, column);
      constexpr int kSize = Accumulator<OfQueries::kColumns>::kSize;
      add_product<Element, kTiling.streamed, OfQueries::kStrips * kSize>(
          sums_, left, right, [&](int i) {
            if (has_patch<OfQueries>()) to.add(i / kSize, i % kSize, d_query[i / kSize][i % kSize]);
          });
    }
  }

  KEEL_DEVICE void store_sums() {
    const float d_value_scale = kFeatures.drops ? call_.dropout.rule.scale : 1;
    const float scale = sums_keys() ? arguments_.gradient_scale : d_value_scale;
    const Matrices to = sums_keys() ? arguments_.d_key : arguments_.d_value;
#pragma unroll
    for (int strip = 0; strip < OfKeys::kStrips; ++strip) {
      const int key = sweep_.origin.key + OfKeys::first_row(warp_) + strip * kStripRows;
      scale_key_gradient<Program::kPacked>(sums_[strip], scale, sweep_.sequence, key);
      store_strip<Element>(to, key_slots<Program::kPacked>(sweep_.sequence, sweep_.key_head, key),
                           OfKeys::first_column(warp_), sums_[strip]);
    }
  }

  KEEL_DEVICE bool sums_keys() const { return warp_ < OfKeys::kCount; }

  const BackwardArguments& arguments_;
  const CallArguments& call_ = arguments_.call;
  Shared& shared_ = shared_storage<Shared>();
  const QuerySweep<Program, kTiling> sweep_;
  const u32 warp_ = threadIdx.x / kWarpSize;
  typename OfKeys::Sums sums_{};  // Of dK or of dV.
};

}  // namespace keel::attention::sm80
