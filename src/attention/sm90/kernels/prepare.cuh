// The kernel that runs before the backward one, with a block for each tile of queries and a warp
// for each strip. It writes their Statistics, and clears the schedule's counter and the sums for dQ
// that are needed.
#pragma once

#include "attention/cuda/kernels/search.cuh"
#include "attention/cuda/kernels/strips.cuh"
#include "attention/sm90/kernels/query_scratch.cuh"

namespace keel::attention::sm90 {

// Asks what the backward kernel's schedulers will ask, and so gets the same answers.
template <class Sweep>
KEEL_DEVICE Visitors count_visitors(const ProgramArguments& program, const Sweep& sweep) {
  TileSearch search(program, sweep);
  int count = 0;
#pragma unroll 1
  while (count < 2 && search.next().is(Tile::kExists)) ++count;
  return count == 0 ? Visitors::kNone : count == 1 ? Visitors::kOne : Visitors::kSeveral;
}

template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void prepare_backward(const SupportArguments& arguments, u32 item) {
  const ProgramArguments& program = arguments.call.program;
  if (item == 0 && threadIdx.x == 0 && arguments.scratch.claimed != nullptr) {
    *arguments.scratch.claimed = 0;
  }
  const AcrossKeys<Program, kTiling.shape(Program::kPeriod)> sweep(arguments.call, item);
  if (!sweep.exists) return;
  const auto [batch, head, query, key] = sweep.origin;
  const ScratchOfTile<Program::kPacked, Program::kPeriod, Operands::kQkWidth> scratch(
      arguments.scratch, program, sweep.sequence, head, query);
  const int strip = warp_index();
  const Rows rows = query_rows<Program::kPacked>(sweep.sequence, head, query)
                        .moved(strip * kStripRows * Program::kPeriod);

  TileStatistics& statistics = scratch.statistics();
  summarise_strip<typename Operands::Element, Operands::kValueWidth * kTiling.parts, Program>(
      arguments.saved, arguments.call, rows, [&](int row, const Statistics& own) {
        const int place = TileStatistics::place_of(strip * kStripRows + row, Program::kUnmodified);
        statistics.pivot[place] = own.pivot;
        statistics.correction[place] = own.correction;
        statistics.delta[place] = own.delta;
        if (row == 0) reinterpret_cast<u8*>(&statistics.has_pivots)[strip] = own.strip_has_pivots;
      });

  const Visitors visitors = count_visitors(program, sweep);
  if (threadIdx.x == 0) {
    statistics.visitors = visitors;
    statistics.turn = 0;
  }
  if (visitors != Visitors::kSeveral || rows.count <= 0) return;
  write_chunks(scratch.sums(strip), Accumulator<Operands::kQkWidth>{});
}

}  // namespace keel::attention::sm90
