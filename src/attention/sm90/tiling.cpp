#include "attention/sm90/tiling.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/sm90/alternatives.h"
#include "attention/sm90/eight_bit.h"
#include "attention/sm90/eight_bit_arguments.h"
#include "attention/sm90/fit.h"
#include "attention/sm90/tensor_maps.h"
#include "base/arithmetic.h"
#include "base/dtype.h"

namespace keel::attention::sm90 {
namespace {

constexpr int kWidthStep = 16;  // The terms of one wgmma.

// Each is a part of the one before. A plain program leaves the most room. It has no tables, no
// slope that varies and no trained captures, and the call has no dropout, no periodic tiles and no
// blocks that cut tiles. A bare one leaves the scores as they are, so that shared memory is its
// limit rather than arithmetic.
enum class Programs { kAny, kPlain, kBare };

// The first row that takes a call's widths and its program serves it.
template <class Tiling>
struct Row {
  int most_qk_width;
  int most_value_width;
  Programs programs;
  int window_bytes;  // What shared memory has left for each tile in flight.
  Tiling tiling;
};

using enum Programs;
using enum BackwardKernel;

// Each tiling is {keys, stages, store columns, holds queries}. With one stage, the next keys can
// load only once both warpgroups have used the last, so they had better do that together.
constexpr auto kForwardRows = std::to_array<Row<ForwardTiling>>({
    {64, 64, kAny, kWindowBytes, {128, 2, 128}},
    {128, 128, kBare, 0, {128, 2, 128, true}},
    {128, 128, kAny, kWindowBytes, {128, 2, 128}},
    {192, 128, kPlain, 0, {128, 2, 64}},
    {256, 256, kAny, 2048, {64, 2, 64}},
    {512, 256, kAny, 1024, {.keys = 64, .stages = 1, .store_columns = 0, .ping_pong = false}},
});

// Tiles of codes are small, which leaves room to ask for them further ahead.
constexpr auto kEightBitRows = std::to_array<Row<ForwardTiling>>({
    {128, 128, kPlain, 0, {kCodedKeys, 4, 128}},
    {128, 128, kAny, kWindowBytes, {kCodedKeys, 3, 128}},
    {256, 128, kAny, 2048, {kCodedKeys, 2, 64}},
});

// Each tiling is {kernel, stages, store columns, reads early, parts, stages of keys}.
constexpr auto kBackwardRows = std::to_array<Row<BackwardTiling>>({
    {64, 64, kBare, 0, {kAssisted, 2, 64, true, 1, 2}},
    {96, 96, kBare, 0, {kAssisted, 2, 64, true}},
    {64, 64, kAny, kWindowBytes, {kAssisted, 3, 64, false, 1, 2}},
    {80, 80, kPlain, 0, {kAssisted, 2, 64}},
    {128, 128, kBare, 0, {kSplit, 3, 128, true}},
    {128, 128, kAny, kWindowBytes, {kSplit, 2, 128}},
    {192, 128, kPlain, 0, {kLean, 2, 128}},
    {256, 256, kAny, 2048, {kWide, 2, 64}},
    {384, 384, kAny, 2048, {kWide, 2, 64, false, 2}},
    {512, 512, kAny, 2048, {kWide, 1, 64, false, 2}},
});

// TMA takes about as long for a small box as for a large one.
constexpr int kFewestBoxRows = 8;

// A warp's 16 rows are of one head.
constexpr int kMostHeadsInTile = kWidestTile / kStripRows;

// Dropout's draws, the order of sums and the sums for captures all follow neighbouring pairs, and
// the length of a packed sequence is unknown.
bool can_be_periodic(const Problem& problem, const Variant& variant) {
  const Program& program = *problem.program;
  const bool trains = variant.pass == Pass::kBackward && !program.trainable_loads.empty();
  const bool fills_tiles = std::min(problem.shape.queries, problem.shape.keys) >=
                           int64_t{kWidestTile} * program.periodic.period;
  return fills_tiles && !variant.drops && !variant.deterministic && !trains && !variant.packed;
}

void choose_row(const auto& rows, const Fit& fit, Variant& variant) {
  const bool is_plain =
      fit.is_plain && !variant.drops && variant.period == 1 && variant.blocks != Blocks::kAnySize;
  const Programs kind = !is_plain ? kAny : variant.unmodified ? kBare : kPlain;
  const auto row = std::ranges::find_if(rows, [&](const auto& row) {
    return row.programs <= kind && variant.operands.qk_width <= row.most_qk_width &&
           variant.operands.value_width <= row.most_value_width;
  });
  variant.tiling = static_cast<int>(row - rows.begin());
  variant.window_bytes = row->window_bytes;
}

void fit_forward(const Problem& problem, const Fit& fit, Variant& variant) {
  if (runs_in_8_bits(problem)) {
    variant.eight_bit = true;
    variant.operands = forward_operands(problem, 2 * kWidthStep);
    choose_row(kEightBitRows, fit, variant);
  } else {
    choose_row(kForwardRows, fit, variant);
    variant.halves_keys = fit.halves_keys && variant.period == 1;
  }
  // The last tile of a packed sequence is half empty on average. With a group's heads side by side
  // it has fewer queries to leave out. They share the search and the tables, so must agree on both.
  if (variant.packed && !reads(*problem.program, kOnHead)) {
    variant.heads = static_cast<int>(std::gcd(problem.shape.group(), kMostHeadsInTile));
  }
  if (variant.paged && has_page_map(problem.inputs.key) && has_page_map(problem.inputs.value)) {
    const int64_t rows = std::gcd(problem.inputs.key.sizes[2], forward_tiling(variant).keys);
    if (rows >= kFewestBoxRows) variant.page_box_rows = static_cast<int>(rows);
  }
}

void fit_backward(const Fit& fit, Variant& variant) {
  choose_row(kBackwardRows, fit, variant);
  if (const BackwardTiling tiling = backward_tiling(variant); tiling.kernel == kWide) {
    Operands& operands = variant.operands;
    operands.qk_width = operands.value_width =
        std::max(operands.qk_width, operands.value_width) / tiling.parts;
  }
}

}  // namespace

Variant plan_variant(const Problem& problem, Pass pass) {
  const Fit fit = fit_of(problem.program);
  const auto operands_for = pass == Pass::kForward ? forward_operands : backward_operands;
  Variant variant = variant_of(problem, pass, operands_for(problem, kWidthStep));
  if (fit.is_periodic && can_be_periodic(problem, variant)) {
    variant.period = problem.program->periodic.period;
    if (variant.blocks != Blocks::kNone) variant.blocks = Blocks::kAnySize;
  }
  if (pass == Pass::kForward) {
    fit_forward(problem, fit, variant);
  } else {
    fit_backward(fit, variant);
  }
  return variant;
}

ForwardTiling forward_tiling(const Variant& variant) {
  if (variant.alternative >= 0) return alternative_tiling(variant.alternative);
  ForwardTiling tiling = variant.eight_bit ? kEightBitRows.at(variant.tiling).tiling
                                           : kForwardRows.at(variant.tiling).tiling;
  if (variant.halves_keys) tiling.keys = std::min(tiling.keys, kWidestTile / 2);
  // Producers that move rows themselves need the registers.
  if ((variant.paged && variant.page_box_rows == 0) || is_float8(variant.operands.cache_dtype)) {
    tiling.holds_queries = false;
  }
  tiling.heads = variant.heads;
  tiling.page_box_rows = variant.page_box_rows;
  return tiling;
}

BackwardTiling backward_tiling(const Variant& variant) {
  return kBackwardRows.at(variant.tiling).tiling;
}

}  // namespace keel::attention::sm90
