// Runs after a call whose modification may fault. Its program keeps just the pairs that do, so the
// search usually finds no tile at all. A block takes a tile of queries, and a warp a strip.
#pragma once

#include "attention/cuda/kernels/search.cuh"
#include "attention/cuda/kernels/spoil.cuh"
#include "attention/cuda/kernels/strided.cuh"

namespace keel::attention::cuda {

// An audit that does not read the batch or the head runs for the first, which stands for all.
KEEL_DEVICE void spoil_row(const AuditArguments& arguments, const Rows& row) {
  const ProgramArguments& program = arguments.call.program;
  const int batches = program.batch == 1 ? arguments.batch : 1;
  const int heads = program.heads == 1 ? arguments.heads : 1;
  for (int slice = lane_index(); slice < batches * heads; slice += kWarpSize) {
    spoil(arguments, row.batch + slice / heads, row.head + slice % heads, row.first);
  }
}

// Bit i says that query `first_query + i` has a fault among the tile's keys, which is reported.
template <class Program>
KEEL_DEVICE u32 audit_tile(const ProgramArguments& program, const Sequence& sequence,
                           const Position& tile, int first_query, int first_position) {
  u32 faulty = 0;
#pragma unroll 2
  for (int i = 0; i < min(kStripRows, sequence.queries - first_query); ++i) {
    const Interval seen = keys_seen_by<true>(sequence, program.sequences.band, first_query + i);
    const int position = max(first_position + first_query + i, 0);
#pragma unroll
    for (int run = 0; run < kAuditTiles.keys.rows; run += kWarpSize) {
      const int key = tile.key + run + lane_index();
      const LonePair pair{program, tile.batch, tile.head, position, min(key, sequence.keys - 1)};
      if (!(Program::keep(pair) & (key >= seen.first) & (key < seen.end))) continue;
      if (Program::kPaged &&
          !place_of<Program>(program, sequence, key).is_in(program.sequences.page_table)) {
        continue;
      }
      const auto [index, size] = Program::culprit(pair);
      const Fault fault = fault_of_program(program.sequences.faults.op, index, size);
      report(program.sequences.faults, fault.kind, fault.value, fault.size);
      faulty |= 1U << i;
    }
  }
  return faulty;
}

template <class Program>
KEEL_DEVICE void audit(const AuditArguments& arguments, u32 item) {
  const ProgramArguments& program = arguments.call.program;
  AcrossKeys<Program, kAuditTiles> sweep(arguments.call, item);
  if (!sweep.exists) return;
  Sequence sequence = sweep.sequence;
  const int first_query = sweep.origin.query + warp_index() * kStripRows;
  int first_position = 0;
  if (arguments.lengths.data != nullptr) {
    // In decoding, the queries have a sequence's last positions, and the search runs over those.
    const i64 length = read_index(arguments.lengths, sequence.number);
    if (length <= 0 || length > program.keys) return;
    sequence.queries = arguments.queries;
    sequence.keys = sweep.sequence.keys = sweep.sequence.queries = length;
    first_position = sequence.keys - sequence.queries;
    sweep.origin.query = max(first_position + sweep.origin.query, 0);
    sweep.count = kAuditTiles.keys.count(length);
  }
  if (first_query >= sequence.queries) return;

  TileSearch search(program, sweep);
  u32 faulty = 0;
#pragma unroll 1
  for (Tile tile = search.next(); tile.is(Tile::kExists); tile = search.next()) {
    faulty |= audit_tile<Program>(program, sequence, tile.corner, first_query, first_position);
  }
  if (arguments.totals.lse == nullptr) return;
  for (faulty = __reduce_or_sync(kAllLanes, faulty); faulty != 0; faulty &= faulty - 1) {
    const int query = first_query + __ffs(faulty) - 1;
    spoil_row(arguments, query_rows<Program::kPacked>(sequence, sweep.origin.head, query));
  }
}

}  // namespace keel::attention::cuda
