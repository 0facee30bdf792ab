// Tables of the values that depend on just one of query, key and distance.
//
// A small kernel fills them before attention runs. A table of values spares the tiles a costly
// subexpression. A table of bounds holds the least and greatest value in each granule, for range
// analysis.
#pragma once

#include "attention/cuda/arguments.h"
#include "attention/cuda/kernels/operations.cuh"
#include "device/arithmetic.cuh"
#include "device/tile.cuh"

namespace keel::attention::cuda {

using namespace device;

// A pair of a query and a key, or the first pair of a tile.
struct Position {
  int batch;
  int head;
  int query;
  int key;
};

template <class T>
struct alignas(2 * sizeof(T)) Range {
  T lower;
  T upper;

  KEEL_DEVICE Range joined(Range other) const {
    return {op::min(lower, other.lower), op::max(upper, other.upper)};
  }
};

// The pairs that range analysis is asked about.
struct Region {
  const ProgramArguments& program;
  int batch;
  int head;
  Range<int> query;
  Range<int> key;
  Range<int> block_state;
};

// What an entry of a table is computed from.
struct TableSite {
  const ProgramArguments& program;
  int batch;
  int head;
  int index;
};

// A rendered program derives each table from this, and adds `static Value compute(TableSite)`.
template <class ValueType, Axis kTableAxis, bool kPerBatch, bool kPerHead, int kWord,
          u32 kPeriod = 1>
struct Table {
  using Value = ValueType;
  static constexpr Axis kAxis = kTableAxis;

  KEEL_DEVICE static int batches(const ProgramArguments& p) { return kPerBatch ? p.batch : 1; }
  KEEL_DEVICE static int heads(const ProgramArguments& p) { return kPerHead ? p.heads : 1; }
  KEEL_DEVICE static int granules(const ProgramArguments& p) {
    return count_phases(kAxis, kPeriod) * phase_length(p) / kGranule;
  }

  // The entry of index 0. Distances start below zero.
  KEEL_DEVICE static int origin(const ProgramArguments& p) {
    return kAxis == Axis::kDistance ? phase_length(p, Axis::kKey) : 0;
  }

  KEEL_DEVICE static int phase_length(const ProgramArguments& p, Axis axis = kAxis) {
    return table_length(axis, ceil_div(p.queries, kPeriod), ceil_div(p.keys, kPeriod));
  }

  // The entries of the pairs of a tile that starts at this one lie side by side.
  KEEL_DEVICE static int entry_of(const ProgramArguments& p, u32 query, u32 key) {
    const auto place = [&](u32 index) -> int {
      return index % kPeriod * phase_length(p) + index / kPeriod;
    };
    if (kAxis == Axis::kDistance) {
      return place(query) - place(key) + (kPeriod - 1) * phase_length(p) + origin(p);
    }
    return kAxis == Axis::kQuery ? place(query) : kAxis == Axis::kKey ? place(key) : 0;
  }

  template <class Entry, int kPerGranule>
  KEEL_DEVICE static Entry* slice(const ProgramArguments& p, int batch, int head) {
    const i64 slice = (kPerBatch ? batch * heads(p) : 0) + (kPerHead ? head : 0);
    auto* entries = reinterpret_cast<Entry*>(p.words[kWord]);
    __builtin_assume(__isGlobal(entries));
    return entries + slice * granules(p) * kPerGranule;
  }

  KEEL_DEVICE static Value* values(const ProgramArguments& p, int batch, int head) {
    return slice<Value, kGranule>(p, batch, head);
  }

  KEEL_DEVICE static Range<Value>* bounds(const ProgramArguments& p, int batch, int head) {
    return slice<Range<Value>, 1>(p, batch, head);
  }

  // Padding repeats the nearest index that exists.
  KEEL_DEVICE static TableSite site(const ProgramArguments& p, int batch, int head, int entry) {
    const int least = kAxis == Axis::kDistance ? 1 - p.keys : 0;
    const int greatest = (kAxis == Axis::kKey ? p.keys : p.queries) - 1;
    const int phase = kPeriod == 1 ? 0 : entry / phase_length(p);
    const int index = (entry - phase * phase_length(p) - origin(p)) * kPeriod + phase -
                      (kAxis == Axis::kDistance ? kPeriod - 1 : 0);
    return {p, batch, head, op::min(op::max(index, least), greatest)};
  }

  KEEL_DEVICE static Range<Value> bounds_over(const Region& region) {
    const Range<int> queries{region.query.lower / kGranule, region.query.upper / kGranule};
    const Range<int> keys{region.key.lower / kGranule, region.key.upper / kGranule};
    const Range<int> span =
        kAxis == Axis::kQuery  ? queries
        : kAxis == Axis::kKey  ? keys
        : kAxis == Axis::kNone ? Range<int>{0, 0}
                               : Range<int>{queries.lower - keys.upper, queries.upper - keys.lower};
    const Range<Value>* entries =
        bounds(region.program, region.batch, region.head) + origin(region.program) / kGranule;
    Range<Value> result = entries[span.lower];
#pragma unroll 1
    for (int i = span.lower + 1; i <= span.upper; ++i) result = result.joined(entries[i]);
    return result;
  }
};

template <class... Tables>
struct TableList {};

// Calls `visit(batch, head, granule)` in one warp of the grid for each granule.
template <class Table, class Visit>
KEEL_DEVICE void for_each_granule(const ProgramArguments& program, Visit visit) {
  const int granules = Table::granules(program);
  const int heads = Table::heads(program);
  const i64 count = i64{granules} * heads * Table::batches(program);
  for_each_in_warps<kSupportThreads>(count, [&](i64 i) {
    const int slice = i / granules;
    visit(slice / heads, slice % heads, static_cast<int>(i - i64{slice} * granules));
  });
}

template <class Table>
KEEL_DEVICE void fill_values(const ProgramArguments& program) {
  for_each_granule<Table>(program, [&](int batch, int head, int granule) {
#pragma unroll 1
    for (int i = lane_index(); i < kGranule; i += kWarpSize) {
      const int entry = granule * kGranule + i;
      Table::values(program, batch, head)[entry] =
          Table::compute(Table::site(program, batch, head, entry));
    }
  });
}

template <class Table>
KEEL_DEVICE void fill_bounds(const ProgramArguments& program) {
  using Value = typename Table::Value;
  // The distances between a granule of queries and one of keys reach as far down as up.
  constexpr int kFirst = Table::kAxis == Axis::kDistance ? 1 - kGranule : 0;
  for_each_granule<Table>(program, [&](int batch, int head, int granule) {
    Range<Value> range{};
#pragma unroll 1
    for (int i = kFirst + lane_index(); i < kGranule; i += kWarpSize) {
      const Value value = Table::compute(Table::site(program, batch, head, granule * kGranule + i));
      range = i < kFirst + kWarpSize ? Range<Value>{value, value} : range.joined({value, value});
    }
    Table::bounds(program, batch, head)[granule] = {
        reduce_lanes<kWarpSize>(range.lower, [](Value a, Value b) { return op::min(a, b); }),
        reduce_lanes<kWarpSize>(range.upper, [](Value a, Value b) { return op::max(a, b); })};
  });
}

template <class... OfValues, class... OfBounds>
KEEL_DEVICE void fill_tables(const ProgramArguments& program, TableList<OfValues...>,
                             TableList<OfBounds...>) {
  (fill_values<OfValues>(program), ...);
  (fill_bounds<OfBounds>(program), ...);
}

}  // namespace keel::attention::cuda
