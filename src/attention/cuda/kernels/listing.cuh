// The kernel that runs first for packed sequences. It checks their boundaries, describes each in a
// Sequence, and lists their tiles, the longest sequences first. A block makes one list.
//
// The order comes from a counting sort by the length that a tile streams past it. Sequences in one
// class may change places from run to run, which changes no result.
#pragma once

#include "attention/cuda/kernels/sequences.cuh"

namespace keel::attention::cuda {

inline constexpr int kLengthClasses = 128;  // Four to each power of two.

template <class Visit>
KEEL_DEVICE void for_each_in_block(int first, int end, Visit visit) {
#pragma unroll 1
  for (int i = first + threadIdx.x; i < end; i += kListingThreads) visit(i);
}

// One wrong boundary leaves no sequence certain, so then all of them are faulty.
KEEL_DEVICE bool check_boundaries(const ListingArguments& arguments) {
  bool is_wrong = false;
  const auto check = [&](const IndexTensor& starts, int i, bool is_bounded, int rows,
                         FaultKind kind) {
    const i64 start = read_index(starts, i);
    const bool is_in_order = i == 0 ? start == 0 : start >= read_index(starts, i - 1);
    if (is_in_order && (!is_bounded || start <= rows)) return;
    report(arguments.faults, kind, start);
    is_wrong = true;
  };
  for_each_in_block(0, arguments.sequences + 1, [&](int i) {
    check(arguments.query_starts, i, true, arguments.queries, FaultKind::kQueryBoundary);
    if (arguments.key_starts.data == nullptr) return;
    check(arguments.key_starts, i, !arguments.is_paged, arguments.keys, FaultKind::kKeyBoundary);
  });
  return __syncthreads_or(is_wrong) == 0;
}

// The one after the last takes the rows that are left.
KEEL_DEVICE Sequence describe(const ListingArguments& arguments, int number, bool is_sound) {
  const bool is_rest = number == arguments.sequences;
  if (!is_sound) {
    return {number, 0, is_rest ? arguments.queries : 0, 0, kFaulty, is_rest ? arguments.keys : 0};
  }
  const auto rows_of = [&](const IndexTensor& starts, int all) {
    return (is_rest ? all : read_index(starts, number + 1)) - read_index(starts, number);
  };
  Sequence sequence{.number = number,
                    .first_query = int(read_index(arguments.query_starts, number)),
                    .queries = int(rows_of(arguments.query_starts, arguments.queries))};
  // Paged keys lie in no order, but tables of their values do.
  sequence.first_key =
      arguments.is_paged ? u32(number) * arguments.keys : read_index(arguments.key_starts, number);
  sequence.key_slots =
      arguments.is_paged ? arguments.keys : rows_of(arguments.key_starts, arguments.keys);
  if (is_rest) return sequence;

  const i64 length = arguments.key_lengths.data != nullptr
                         ? read_index(arguments.key_lengths, number)
                         : rows_of(arguments.key_starts, 0);
  const bool fits = length >= 0 && length <= sequence.key_slots;
  if (!fits) report(arguments.faults, FaultKind::kLength, length);
  sequence.keys = fits ? length : kFaulty;
  return sequence;
}

class Lister {
 public:
  KEEL_DEVICE explicit Lister(const ListingArguments& arguments) : arguments_(arguments) {}

  KEEL_DEVICE void run() {
    __shared__ int cursors[kLengthClasses];  // First each class's tiles, then its next entry.
    __shared__ int listed;
    __shared__ int used;  // Only empty sequences follow so many.
    if (threadIdx.x < kLengthClasses) cursors[threadIdx.x] = 0;
    if (threadIdx.x == 0) used = 0;
    const bool is_sound = check_boundaries(arguments_);

    for_each_in_block(0, arguments_.sequences + 1, [&](int number) {
      const Sequence sequence = describe(arguments_, number, is_sound);
      if (blockIdx.x == 0) arguments_.records[number] = sequence;
      if (tiles_of(sequence) == 0) return;
      atomicAdd(&cursors[class_of(sequence)], tiles_of(sequence));
      atomicMax(&used, number + 1);
    });
    __syncthreads();
    if (warp_index() == 0) listed = scan(cursors);
    __syncthreads();

    WorkEntry* entries = list_.schedule.entries;
    for_each_in_block(0, used, [&](int number) {
      const Sequence sequence = describe(arguments_, number, is_sound);
      const int tiles = tiles_of(sequence);
      const WorkEntry entry{sequence, atomicAdd(&cursors[class_of(sequence)], tiles),
                            list_.slices_per_round(streamed_rows(sequence))};
      for (int tile = 0; tile < tiles; ++tile) entries[entry.first_entry + tile] = entry;
    });
    for_each_in_block(listed, list_.schedule.tiles, [&](int i) { entries[i] = {}; });
  }

 private:
  KEEL_DEVICE int tiles_of(const Sequence& sequence) const {
    if (list_.holds_keys) return ceil_div(sequence.key_slots, list_.tile_rows);
    const bool is_decoded =
        sequence.queries <= list_.most_decoded && sequence.number < arguments_.sequences;
    return is_decoded ? 0 : ceil_div(sequence.queries, list_.tile_rows);
  }

  KEEL_DEVICE int streamed_rows(const Sequence& sequence) const {
    return list_.holds_keys ? sequence.queries : max(sequence.keys, 0);
  }

  // The longest get class 0. A float's bits are a logarithm.
  KEEL_DEVICE int class_of(const Sequence& sequence) const {
    const u32 in_band = u32(arguments_.band.left) + u32(arguments_.band.right) + 1;
    const float length = min(u32(streamed_rows(sequence)), in_band) + 1;
    return kLengthClasses - 1 - ((__float_as_uint(length) - __float_as_uint(1)) >> 21);
  }

  // A warp replaces each count by the sum of those before it, and returns the sum of all.
  KEEL_DEVICE static int scan(int (&counts)[kLengthClasses]) {
    int total = 0;
#pragma unroll
    for (int first = 0; first < kLengthClasses; first += kWarpSize) {
      const int own = counts[first + lane_index()];
      int sum = own;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, sum, step);
        sum += lane_index() >= step ? earlier : 0;
      }
      counts[first + lane_index()] = total + sum - own;
      total += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
    }
    return total;
  }

  const ListingArguments& arguments_;
  const WorkList& list_ = arguments_.lists[blockIdx.x];
};

KEEL_DEVICE void list_tiles(const ListingArguments& arguments) { Lister(arguments).run(); }

}  // namespace keel::attention::cuda
