// A block stores one tile: up to `tile_tokens` consecutive new tokens of one sequence.
//
// 1. It finds its sequence, and reads that one's length.
// 2. Each thread checks one token and leaves its page in shared memory. A barrier follows.
// 3. If all tokens passed, all threads copy the keys and the values.
// 4. It counts its tile as stored, and the block that completes the count advances the length.
//
// So a length changes only after every block of its sequence has read it, and not at all if one of
// them met a fault. What the others have stored then lies past the length, in the sequence's own
// pages. Every return is taken by the whole block. With `new_lengths` there is no step 4.
#pragma once

#include "attention/paging/arguments.h"
#include "device/basics.cuh"
#include "device/fault.cuh"

namespace keel::attention::paging::cuda {

using device::i64;
using device::u32;

struct WorkTile {
  int row;
  i64 index;  // Among the row's tiles. It may be past the last, or negative if cu_seq is wrong.
};

// Packed rows get their blocks without a prefix sum. This gives each as many as it needs, or one
// more.
KEEL_DEVICE i64 first_block(const KernelArguments& arguments, int row) {
  const i64 begin = min(max(arguments.append.boundary(row), i64{0}), i64{arguments.append.tokens});
  return static_cast<int>(begin) / arguments.tile_tokens + i64{row};
}

KEEL_DEVICE WorkTile work_tile_of(const KernelArguments& arguments, int block) {
  const Append& append = arguments.append;
  if (!append.is_packed()) {
    const int tiles = max(append.tokens - 1, 0) / arguments.tile_tokens + 1;
    return {block / tiles, block % tiles};
  }
  int row = 0;  // Becomes the last whose blocks start at this one or before.
  for (int end = append.rows; end - row > 1;) {
    const int middle = row + (end - row) / 2;
    (first_block(arguments, middle) <= block ? row : end) = middle;
  }
  return {row, block - first_block(arguments, row)};
}

KEEL_DEVICE bool has_no_pages(const Append& append, int sequence) {
  bool has_page = false;
  for (u32 column = threadIdx.x; column < u32(append.columns); column += kBlockThreads) {
    has_page |= append.page_at(sequence, static_cast<int>(column)) != kNoPage;
  }
  return __syncthreads_or(has_page) == 0;
}

struct Slot {
  int page;
  int offset;
};

// A unit with a `store` of its own converts what it moves, which may fail.
template <class Unit>
inline constexpr bool kMayFault = requires { &Unit::store; };

template <class Unit>
KEEL_DEVICE void copy_tile(const Append& append, const Copy& copy, int row, Span tokens,
                           const Slot* slots, Fault& fault) {
  const u32 heads = append.heads;
  const u32 units = copy.units;
  const u32 count = static_cast<u32>(tokens.size()) * heads * units;
  for (u32 i = threadIdx.x; i < count; i += kBlockThreads) {
    const u32 unit = i % units;
    const u32 head = i / units % heads;
    const u32 token = i / units / heads;
    const char* from = copy.from.at(row, head, tokens.begin + token, unit);
    char* to = copy.to.at(slots[token].page, head, slots[token].offset, unit);
    if constexpr (kMayFault<Unit>) {
      const Fault own = Unit::store(from, to, copy.scale(append.first_sequence + row, head));
      if (own.kind != FaultKind::kNone) fault = own;
    } else {
      *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
    }
  }
}

// `report` takes a Fault. It is an argument so that the host can run this in tests.
template <class Unit, class Report>
KEEL_DEVICE void append_tile(const KernelArguments& arguments, const Report& report) {
  __shared__ Slot slots[kBlockThreads];  // NOLINT(*-avoid-c-arrays)
  const Append& append = arguments.append;
  const auto block = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);

  // Wrong boundaries can hide a row from the search, so block r answers for those of row r.
  if (thread == 0 && block < append.rows) {
    const Fault fault = append.check_span(block, append.span_of(block));
    if (fault.kind != FaultKind::kNone) report(fault);
    if (append.new_lengths.data != nullptr) append.write_new_length(block);
  }

  const auto [row, tile] = work_tile_of(arguments, block);
  const Span span = append.span_of(row);
  if (append.check_span(row, span).kind != FaultKind::kNone) return;
  const i64 first = tile * arguments.tile_tokens;
  if (first < 0 || first >= span.size()) return;
  const Span tokens{span.begin + first, min(span.begin + first + arguments.tile_tokens, span.end)};

  const int sequence = append.first_sequence + row;
  const int length = append.lengths[sequence];
  if (append.skips_idle && length == 0 && has_no_pages(append, sequence)) return;

  Fault fault = fault_of(FaultKind::kNone);
  if (thread < tokens.size()) {
    fault = append.check_token(sequence, length, first + thread);
    if (fault.kind == FaultKind::kNone) {
      const auto position = static_cast<int>(length + first + thread);
      slots[thread] = {append.page_at(sequence, position / append.page_size),
                       position % append.page_size};
    } else {
      report(fault);
    }
  }
  if (__syncthreads_or(fault.kind != FaultKind::kNone) != 0) return;

  copy_tile<Unit>(append, append.keys, row, tokens, slots, fault);
  copy_tile<Unit>(append, append.values, row, tokens, slots, fault);
  if constexpr (kMayFault<Unit>) {
    if (fault.kind != FaultKind::kNone) report(fault);
    if (__syncthreads_or(fault.kind != FaultKind::kNone) != 0) return;
  }

  if (append.new_lengths.data != nullptr) return;
  const auto added = static_cast<int>(span.size());
  const u32 other_tiles = (added - 1) / arguments.tile_tokens;
  if (thread == 0 &&
      (other_tiles == 0 || atomicAdd(arguments.stored_tiles + row, 1U) == other_tiles)) {
    append.lengths[sequence] = length + added;
  }
}

template <class Unit>
KEEL_DEVICE void append_tokens(const KernelArguments& arguments) {
  append_tile<Unit>(arguments, [&](const Fault& fault) {
    device::report(arguments.faults, fault.kind, fault.value, fault.size);
  });
}

}  // namespace keel::attention::paging::cuda
