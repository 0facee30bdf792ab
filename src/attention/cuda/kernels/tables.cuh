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

template <class T>
KEEL_DEVICE Range<T> joined_across_lanes(Range<T> range) {
  return {reduce_lanes<kWarpSize>(range.lower, [](T a, T b) { return op::min(a, b); }),
          reduce_lanes<kWarpSize>(range.upper, [](T a, T b) { return op::max(a, b); })};
}

// The pairs that range analysis is asked about.
struct Region {
  const ProgramArguments& program;
  int batch;
  int head;
  Range<int> query;
  Range<int> key;
  Range<int> block_state;
  bool is_coarse = false;  // Whether looser bounds, from the coarse copies, will do.
};

// What an entry of a table is computed from.
struct TableSite {
  const ProgramArguments& program;
  int batch;
  int head;
  int index;
};

// A rendered program derives each table from this, and adds `static Value compute(TableSite)`. With
// `kPacked`, the sequences lie end to end in one slice for each head.
template <class ValueType, Axis kTableAxis, bool kPerBatch, bool kPerHead, bool kPacked, int kWord,
          u32 kPeriod = 1>
struct Table {
  using Value = ValueType;
  static constexpr Axis kAxis = kTableAxis;

  KEEL_DEVICE static int batches(const ProgramArguments& p) {
    return kPerBatch && !kPacked ? p.batch : 1;
  }
  KEEL_DEVICE static int heads(const ProgramArguments& p) { return kPerHead ? p.heads : 1; }

  // In one slice.
  KEEL_DEVICE static int granules(const ProgramArguments& p) {
    if (kPacked) return table_start(kAxis, p.batch, p.queries, p.sequences.key_slots) / kGranule;
    return count_phases(kAxis, kPeriod) * phase_length(p) / kGranule;
  }

  KEEL_DEVICE static i64 all_granules(const ProgramArguments& p) {
    return i64{granules(p)} * heads(p) * batches(p);
  }

  // The entry of index 0. Distances start below zero.
  KEEL_DEVICE static int origin(const ProgramArguments& p, int batch) {
    if constexpr (kPacked) {
      const int below = table_length(Axis::kKey, 0, __ldg(&p.sequences.packed[batch].key_slots));
      return start(p, batch) + (kAxis == Axis::kDistance ? below : 0);
    }
    return kAxis == Axis::kDistance ? phase_length(p, Axis::kKey) : 0;
  }

  KEEL_DEVICE static int phase_length(const ProgramArguments& p, Axis axis = kAxis) {
    return table_length(axis, ceil_div(p.queries, kPeriod), ceil_div(p.keys, kPeriod));
  }

  // The entries of the pairs of a tile that starts at this one lie side by side.
  KEEL_DEVICE static int entry_of(const ProgramArguments& p, const Position& pair) {
    const auto place = [&](u32 index) -> int {
      return index % kPeriod * phase_length(p) + index / kPeriod;
    };
    const int entry = kAxis == Axis::kDistance
                          ? place(pair.query) - place(pair.key) + (kPeriod - 1) * phase_length(p)
                      : kAxis == Axis::kQuery ? place(pair.query)
                      : kAxis == Axis::kKey   ? place(pair.key)
                                              : 0;
    return origin(p, pair.batch) + entry;
  }

  KEEL_DEVICE static i64 first_granule(const ProgramArguments& p, int batch, int head) {
    return i64{(kPerBatch && !kPacked ? batch * heads(p) : 0) + (kPerHead ? head : 0)} *
           granules(p);
  }

  template <class Entry>
  KEEL_DEVICE static Entry* entries(const ProgramArguments& p) {
    auto* entries = reinterpret_cast<Entry*>(p.words[kWord]);
    __builtin_assume(__isGlobal(entries));
    return entries;
  }

  KEEL_DEVICE static Value* values(const ProgramArguments& p, int batch, int head) {
    return entries<Value>(p) + first_granule(p, batch, head) * kGranule;
  }

  KEEL_DEVICE static Range<Value>* bounds(const ProgramArguments& p, int batch, int head) {
    return entries<Range<Value>>(p) + first_granule(p, batch, head);
  }

  // The sequence that a granule of a slice belongs to.
  KEEL_DEVICE static int owner(const ProgramArguments& p, int batch, int granule) {
    if constexpr (!kPacked) return batch;
    int lower = 0;
    for (int upper = p.batch; upper - lower > 1;) {
      const int middle = (lower + upper) / 2;
      (start(p, middle) <= granule * kGranule ? lower : upper) = middle;
    }
    return lower;
  }

  // Padding repeats the nearest index that exists.
  KEEL_DEVICE static TableSite site(const ProgramArguments& p, int batch, int head, int entry) {
    const int queries = kPacked ? op::max(p.sequences.packed[batch].queries, 1) : p.queries;
    const int keys = kPacked ? op::max(p.sequences.packed[batch].keys, 1) : p.keys;
    const int least = kAxis == Axis::kDistance ? 1 - keys : 0;
    const int greatest = (kAxis == Axis::kKey ? keys : queries) - 1;
    const int phase = kPeriod == 1 ? 0 : entry / phase_length(p);
    const int index = (entry - phase * phase_length(p) - origin(p, batch)) * kPeriod + phase -
                      (kAxis == Axis::kDistance ? kPeriod - 1 : 0);
    return {p, batch, head, op::min(op::max(index, least), greatest)};
  }

  KEEL_DEVICE static Range<Value> bounds_over(const Region& region) {
    const ProgramArguments& p = region.program;
    const Range<int> queries{region.query.lower / kGranule, region.query.upper / kGranule};
    const Range<int> keys{region.key.lower / kGranule, region.key.upper / kGranule};
    const Range<int> span =
        kAxis == Axis::kQuery  ? queries
        : kAxis == Axis::kKey  ? keys
        : kAxis == Axis::kNone ? Range<int>{0, 0}
                               : Range<int>{queries.lower - keys.upper, queries.upper - keys.lower};
    u32 first = first_granule(p, region.batch, region.head) + origin(p, region.batch) / kGranule +
                span.lower;
    int further = span.upper - span.lower;
    const Range<Value>* copy = entries<Range<Value>>(p);
    if (region.is_coarse) {
      u32 count = all_granules(p);
#pragma unroll
      for (int level = 0; level < 2; ++level) {
        if (further < kCoarsening / 2) break;
        copy += count;
        count = ceil_div(count, kCoarsening);
        further = (first % kCoarsening + further) / kCoarsening;
        first /= kCoarsening;
      }
    }
    Range<Value> result = copy[first];
#pragma unroll 1
    for (int i = 1; i <= further; ++i) result = result.joined(copy[first + i]);
    return result;
  }

 private:
  KEEL_DEVICE static int start(const ProgramArguments& p, int batch) {
    const Sequence& sequence = p.sequences.packed[batch];
    return table_start(kAxis, batch, u32(__ldg(&sequence.first_query)),
                       u32(__ldg(&sequence.first_key)));
  }
};

template <class... Tables>
struct TableList {};

// Calls `visit(batch, head, granule)` in one warp of the grid for each granule.
template <class Table, class Visit>
KEEL_DEVICE void for_each_granule(const ProgramArguments& program, Visit visit) {
  const int granules = Table::granules(program);
  const int heads = Table::heads(program);
  for_each_in_warps<kSupportThreads>(Table::all_granules(program), [&](i64 i) {
    const int slice = i / granules;
    const int granule = i - i64{slice} * granules;
    visit(Table::owner(program, slice / heads, granule), slice % heads, granule);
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
    Table::bounds(program, batch, head)[granule] = joined_across_lanes(range);
  });
}

template <class... OfValues, class... OfBounds>
KEEL_DEVICE void fill_tables(const ProgramArguments& program, TableList<OfValues...>,
                             TableList<OfBounds...>) {
  (fill_values<OfValues>(program), ...);
  (fill_bounds<OfBounds>(program), ...);
}

}  // namespace keel::attention::cuda
