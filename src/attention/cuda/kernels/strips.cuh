// What a warp reads and writes for a strip of 16 rows, straight from its registers.
#pragma once

#include "attention/cuda/kernels/schedule.cuh"
#include "attention/cuda/kernels/strided.cuh"
#include "device/tile.cuh"

namespace keel::attention::cuda {

template <class Element>
KEEL_DEVICE Element* start_of(const StridedTensor& tensor, const Rows& rows) {
  return row_of<Element>(tensor, rows.batch, rows.head, rows.first);
}

// This warp's queries, in a kernel with a block for each tile of kSupportQueries.
template <bool kPacked, int kPeriod = 1>
struct SupportStrip {
  Sequence sequence;
  int tile_query;
  int query;
  Rows rows;  // There are none past the last item.

  KEEL_DEVICE explicit SupportStrip(const CallArguments& call, u32 number) {
    const QueryItem<kPacked, Tiles{kSupportQueries, kPeriod}> item(call, number,
                                                                   call.program.heads);
    sequence = item.sequence;
    tile_query = item.tiles > 0 ? item.query() : 0;
    query = tile_query + warp_index() * kStripRows * kPeriod;
    rows = query_rows<kPacked>(sequence, item.slice, query);
  }
};

// Word j of lane t and word t of lane j change places, in each quad.
KEEL_DEVICE uint4 transpose_in_quad(u32 (&words)[4], int lane) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool is_upper = (lane & bit) != 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u32& lower = words[i * (3 - bit)];
      u32& upper = words[i * (3 - bit) + bit];
      const u32 received = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
      lower = is_upper ? received : lower;
      upper = is_upper ? upper : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Rounds a strip and writes the part of it that exists, 16 bytes from a lane at a time. The strip
// takes every `kStep`-th row.
template <class Element, int kStep = 1, int kColumns>
KEEL_DEVICE void store_strip(const Matrices& to, const Rows& rows, int first_column,
                             const Accumulator<kColumns>& strip) {
  const Fragment<kColumns> rounded = narrow<Element>(strip);
  const int lane = lane_index_here();
  const int offset = lane % 4 * kChunkColumns;
  const int columns_left = min(to.columns - first_column, kColumns) - offset;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Rows row = rows.moved((lane / 4 + 8 * half) * kStep);
    u16* start = start_of<u16>(to.tensor, row) + first_column + offset;
#pragma unroll
    for (int across = 0; across < kColumns; across += 4 * kChunkColumns) {
      u32 words[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (across + i * kChunkColumns < kColumns)
          words[i] = rounded.pairs[across / 4 + 2 * i + half];
      }
      const uint4 chunk = transpose_in_quad(words, lane);
      if ((row.count > 0) & (across < columns_left)) {
        *reinterpret_cast<uint4*>(start + across) = chunk;
      }
    }
  }
}

// Scales the dK or dV of a strip that starts at `key`. Unused slots get zeros, even where their
// sequence's NaN has met their zero weights.
template <bool kPacked, int kColumns>
KEEL_DEVICE void scale_key_gradient(Accumulator<kColumns>& sums, float scale,
                                    const Sequence& sequence, int key) {
  sums.scale_rows(scale, scale);
  if (!kPacked || key + kStripRows <= sequence.keys) return;
  const float unused = poisoned<kPacked>(0, sequence);
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) {
    sums[i] = key + sums.first_row() + sums.row_offset(i) < sequence.keys ? sums[i] : unused;
  }
}

// A query's whole quad calls this.
template <bool kMayFindMaxScores>
KEEL_DEVICE void store_totals(const Totals& totals, const ProgramArguments& program,
                              const Rows& query, float lse, float lse_residual, float max_score) {
  if (lane_index() % 4 != 0 || query.count <= 0) return;
  const i64 index = index_of(program, query);
  totals.lse[index] = lse;
  totals.lse_residual[index] = lse_residual;
  if (kMayFindMaxScores && totals.max_scores != nullptr) totals.max_scores[index] = max_score;
}

// For bare products, which are scaled and shifted in one step. Their whole LSE is in the correction
// unless it is so large that rounding it there would show.
KEEL_DEVICE Statistics statistics_of_products(float lse, float residual, float scale) {
  const auto excess = [&](float pivot) { return fmaf(-pivot, scale, lse) + residual; };
  float pivot = 0;
  if (fabsf(lse) > kLargeScore) {
    pivot = __fdividef(lse, scale);
    pivot += __fdividef(excess(pivot), scale);
  }
  return {pivot, -excess(pivot) * kLog2E};
}

// The Statistics of a strip of 16-bit queries, which takes every `kStep`-th row. Eight lanes read a
// row, a line of the cache at a time. Calls `write(row, statistics)` in one lane for each row.
template <class Element, int kWidth, class Program, class Write>
KEEL_DEVICE void summarise_strip(const Saved& saved, const CallArguments& call, const Rows& strip,
                                 Write write) {
  const ProgramArguments& program = call.program;
  constexpr int kLanesPerRow = kPanelColumns / kChunkColumns;
  constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
  constexpr int kPasses = kStripRows / kRowsAtOnce;
  const int chunk = lane_index() % kLanesPerRow;
  const auto row_in = [](int pass) { return pass * kRowsAtOnce + lane_index() / kLanesPerRow; };

  // These are asked for first, so that all the loads wait together.
  const Rows own = strip.moved(row_in(chunk) * Program::kPeriod);
  const bool is_read = chunk < kPasses && own.count > 0;
  const float lse = is_read ? saved.lse[index_of(program, own)] : -kInfinity;
  const float residual = is_read ? saved.lse_residual[index_of(program, own)] : 0;

  float delta = 0;
#pragma unroll(kWidth <= 64 ? 4 : kWidth <= 128 ? 2 : 1)  // More loads would cost occupancy.
  for (int pass = 0; pass < kPasses; ++pass) {
    const Rows query = strip.moved(row_in(pass) * Program::kPeriod);
    float dot = 0;
#pragma unroll
    for (int across = 0; across < kWidth; across += kPanelColumns) {
      const int column = across + chunk * kChunkColumns;
      const auto read = [&](const Matrices& from) {
        const auto* bits =
            reinterpret_cast<const uint4*>(start_of<u16>(from.tensor, query) + column);
        return query.count > 0 && column < from.columns ? *bits : uint4{};
      };
      dot = add_products<Element>(dot, read(saved.output), read(saved.d_output));
    }
    dot = sum_lanes<kLanesPerRow>(dot);
    if (chunk == pass) delta = dot;
  }

  Statistics statistics = Program::kUnmodified ? Statistics{0, -kInfinity} : Statistics{kInfinity};
  if (lse != -kInfinity) {
    if (saved.d_lse.data != nullptr) delta -= *start_of<float>(saved.d_lse, own);
    statistics = Program::kUnmodified ? statistics_of_products(lse, residual, call.scale)
                                      : Statistics{lse, -residual * kLog2E};
    statistics.delta = delta;
  }
  statistics.strip_has_pivots =
      Program::kUnmodified && __any_sync(kAllLanes, statistics.pivot != 0);
  if (chunk < kPasses) write(row_in(chunk), statistics);
}

// A pair's weight from its Statistics. If the program is unmodified, `score` is the bare product,
// from which the caller has taken the pivot.
template <class Program>
KEEL_DEVICE float recomputed_weight(float score, float scale, float pivot, float correction) {
  return fast_exp2(Program::kUnmodified ? fmaf(score, scale * kLog2E, correction)
                                        : fmaf(__fsub_rn(score, pivot), kLog2E, correction));
}

}  // namespace keel::attention::cuda
