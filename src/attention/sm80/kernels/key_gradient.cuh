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

// A matrix cut into a patch for each of `kWarps` warps, or for fewer if it is small.
template <int kAllRows, int kAllColumns, int kWarps>
struct Patches {
  static constexpr int kArea = kAllRows * kAllColumns / kWarps > kStripRows* kStripRows
                                   ? kAllRows * kAllColumns / kWarps
                                   : kStripRows * kStripRows;
  static constexpr int kCount = kAllRows * kAllColumns / kArea;
  static constexpr int kRows = [] {
    int rows = kStripRows;
    while (rows < kAllRows && (4 * rows * rows <= kArea || kArea > rows * kAllColumns)) rows *= 2;
    return rows;
  }();
  static constexpr int kColumns = kArea / kRows;
  static constexpr int kStrips = kRows / kStripRows;

  using Sums = Accumulator<kColumns>[kStrips];

  KEEL_DEVICE static int first_row(u32 patch) { return patch / (kAllColumns / kColumns) * kRows; }
  KEEL_DEVICE static int first_column(u32 patch) {
    return patch % (kAllColumns / kColumns) * kColumns;
  }
};

template <class Element, Tiling kTiling, Features kFeatures, class Program>
class KeyGradient {
 public:
  KEEL_DEVICE explicit KeyGradient(const BackwardArguments& arguments) : arguments_(arguments) {}

  KEEL_DEVICE void run() {
    shared_.held.start_loading(operands_, route_.keys);
    sweep(
        operands_.program, route_, shared_.stages,
        [&](Stage& stage, const Tile& tile) { stage.start_loading(arguments_, queries_of(tile)); },
        [&](const Stage& stage, const Tile& tile) {
          if (OfScores::kCount == kTiling.warps || warp_ < OfScores::kCount) {
            differentiate_scores(stage, tile);
          }
          __syncthreads();
          add_to_gradients(stage, tile);
        });
    store_sums();
  }

 private:
  using OfScores = Patches<kTiling.held, kTiling.streamed, kTiling.warps>;
  using OfKeys = Patches<kTiling.held, kTiling.width, kTiling.warps / 2>;
  using OfQueries = Patches<kTiling.streamed, kTiling.width, kTiling.warps>;
  static_assert(2 * OfKeys::kCount == kTiling.warps && OfQueries::kCount == kTiling.warps);

  using Stage = QueriesAndGradients<SharedRows, kTiling>;

  struct Shared {
    KeysAndValues<SharedRows<kTiling.held, kTiling>> held;
    Stage stages[kTiling.stages];
    // The sweep's barrier guards these against the next tile.
    SharedSquares<kTiling.held, kTiling.streamed> weights, d_scores;
  };
  static_assert(sizeof(Shared) == half_shared_bytes(Job::kKeyGradient, kTiling));

  KEEL_DEVICE void differentiate_scores(const Stage& stage, const Tile& tile) {
    using Values = Accumulator<OfScores::kColumns>;
    const int key = OfScores::first_row(warp_);
    const int query = OfScores::first_column(warp_);
    typename OfScores::Sums products{};
    add_product<Element, kTiling.width>(products, shared_.held.keys.rows_as_left(key),
                                        stage.queries.rows_as_right(query));

    const Pairs<Program, OfScores::kColumns, true> pairs(operands_, tile, key, query);
    const Statistics* statistics = stage.statistics + query + Values::first_column();
    auto gradients = score_gradients<Element, kFeatures.drops>(
        operands_, pairs, products,
        [=](int /*strip*/, int i) { return statistics[Values::column_offset(i)]; });
    Fragment<OfScores::kColumns> weights[OfScores::kStrips];
#pragma unroll
    for (int strip = 0; strip < OfScores::kStrips; ++strip) weights[strip] = gradients.weigh(strip);

    typename OfScores::Sums d_weights{};
    add_product<Element, kTiling.width>(d_weights, shared_.held.values.rows_as_left(key),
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
    const auto left = factors.rows_as_left(OfKeys::first_row(patch_of_keys()));
    const auto right = rows.columns_as_right(OfKeys::first_column(patch_of_keys()));
    if constexpr (kFeatures.takes_turns) {
      add_product<Element, kTiling.streamed>(sums_, left, right);
    } else {
      const int query = OfQueries::first_row(warp_);
      const int column = OfQueries::first_column(warp_);
      typename OfQueries::Sums d_query{};
      add_product<Element, kTiling.held>(d_query, shared_.d_scores.columns_as_left(query),
                                         shared_.held.keys.columns_as_right(column));

      // In one burst, the additions would hold up the loads behind them.
      const QuerySums<kTiling.width> to(arguments_, queries_of(tile).moved(query), column);
      constexpr int kSize = Accumulator<OfQueries::kColumns>::kSize;
      add_product<Element, kTiling.streamed, OfQueries::kStrips * kSize>(
          sums_, left, right,
          [&](int i) { to.add(i / kSize, i % kSize, d_query[i / kSize][i % kSize]); });
    }
  }

  KEEL_DEVICE void store_sums() {
    const float d_value_scale = kFeatures.drops ? operands_.dropout.rule.scale : 1;
    const float scale = sums_keys() ? arguments_.gradient_scale : d_value_scale;
    const Matrices to = sums_keys() ? arguments_.d_key : arguments_.d_value;
    const Row first = route_.keys.moved(OfKeys::first_row(patch_of_keys()));
#pragma unroll
    for (int strip = 0; strip < OfKeys::kStrips; ++strip) {
      sums_[strip].scale_rows(scale, scale);
      store_strip<Element>(to, first.moved(strip * kStripRows),
                           OfKeys::first_column(patch_of_keys()), sums_[strip]);
    }
  }

  KEEL_DEVICE bool sums_keys() const { return warp_ < OfKeys::kCount; }
  KEEL_DEVICE u32 patch_of_keys() const { return warp_ % OfKeys::kCount; }

  const BackwardArguments& arguments_;
  const Operands& operands_ = arguments_.operands;
  Shared& shared_ = shared_storage<Shared>();
  const AcrossQueries<Program, kTiling> route_{operands_};
  const u32 warp_ = threadIdx.x / kWarpSize;
  typename OfKeys::Sums sums_{};  // Of dK or of dV.
};

}  // namespace keel::attention::sm80
