// An append as both back ends see it, and the rules that both apply to each sequence and token.
// NVRTC compiles this too, so it uses no standard header.
#pragma once

#include "device/fault.h"

namespace keel::attention::paging {

using device::Fault;
using device::FaultKind;

template <class T>
struct Vector {
  T* data;
  long long stride;

  constexpr T& operator[](long long index) const { return data[index * stride]; }
};

// [outer, head, token, unit], with strides in bytes. `outer` is a page, or a row of a batch.
struct Tokens {
  char* data;
  long long outer_stride;
  long long head_stride;
  long long token_stride;
  long long unit_stride;

  constexpr char* at(long long outer, long long head, long long token, long long unit) const {
    return data + outer * outer_stride + head * head_stride + token * token_stride +
           unit * unit_stride;
  }
};

// The keys or the values. They move in units, which are elements or aligned runs of them.
struct Copy {
  Tokens from;
  Tokens to;
  int units;            // In one head of one token.
  const float* scales;  // For tokens that are quantized. Null for a scale of 1.
  long long scale_strides[2];

  constexpr float scale(int sequence, int head) const {
    return scales == nullptr ? 1 : scales[sequence * scale_strides[0] + head * scale_strides[1]];
  }
};

// A sequence's new tokens, as indices along the token dimension of the inputs.
struct Span {
  long long begin;
  long long end;

  constexpr long long size() const { return end - begin; }
};

constexpr Fault fault_of(FaultKind kind, long long value = 0) {
  return {device::Operator::kCacheAppend, kind, value};
}

// For a finite value divided by its scale. It may be just above the largest that float8 holds, as
// when the scale was made from it.
constexpr Fault check_fit(float scaled, float largest) {
  const float magnitude = scaled < 0 ? -scaled : scaled;
  if (magnitude <= largest + largest / 32) return fault_of(FaultKind::kNone);
  const long long shown = magnitude < 0x1p62F ? static_cast<long long>(magnitude) : 1LL << 62;
  return {device::Operator::kCacheAppend, FaultKind::kOverflow, shown,
          static_cast<unsigned>(largest)};
}

inline constexpr int kNoPage = -1;

// A row is a sequence's place in the inputs: row r belongs to sequence `first_sequence + r`.
struct Append {
  Copy keys;
  Copy values;
  int unit_bytes;
  int heads;
  int rows;
  int first_sequence;
  int tokens;  // In each row, or in all if they are packed.
  bool skips_idle;
  Vector<const int> cu_seq_32;  // Packed tokens have one of these two.
  Vector<const long long> cu_seq_64;

  int pages;
  int page_size;
  int columns;  // Of the page table.
  Vector<int> lengths;
  Vector<int> new_lengths;  // Null if `lengths` itself advances.
  const int* page_table;    // Null if each sequence has the page of its own number.
  long long table_row_stride;
  long long table_column_stride;
  Vector<const unsigned char> is_shared;  // Null if none is.

  constexpr bool is_packed() const { return cu_seq_32.data || cu_seq_64.data; }
  constexpr int capacity() const { return columns * page_size; }

  constexpr long long boundary(int index) const {
    return cu_seq_32.data ? cu_seq_32[index] : cu_seq_64[index];
  }

  constexpr Span span_of(int row) const {
    return is_packed() ? Span{boundary(row), boundary(row + 1)} : Span{0, tokens};
  }

  constexpr int page_at(int sequence, int column) const {
    if (page_table == nullptr) return sequence;
    return page_table[sequence * table_row_stride + column * table_column_stride];
  }

  constexpr void write_new_length(int row) const {
    new_lengths[row] = static_cast<int>(lengths[row] + span_of(row).size());
  }

  constexpr Fault check_span(int row, Span span) const {
    if (span.begin < 0 || (row == 0 && span.begin != 0)) {
      return fault_of(FaultKind::kTokenBoundary, span.begin);
    }
    if (span.end < span.begin || span.end > tokens) {
      return fault_of(FaultKind::kTokenBoundary, span.end);
    }
    return fault_of(FaultKind::kNone);
  }

  // Whether a sequence that holds `length` tokens may write its new one of number `index`.
  constexpr Fault check_token(int sequence, int length, long long index) const {
    if (length < 0 || length > capacity()) return fault_of(FaultKind::kLength, length);
    if (length + index >= capacity()) return fault_of(FaultKind::kUnreserved, sequence);
    const int page = page_at(sequence, static_cast<int>(length + index) / page_size);
    if (page == kNoPage) return fault_of(FaultKind::kUnreserved, sequence);
    if (page < 0 || page >= pages) return fault_of(FaultKind::kPage, page);
    const bool is_lent = is_shared.data != nullptr && is_shared[page] != 0;
    return is_lent ? fault_of(FaultKind::kSharedPage, page) : fault_of(FaultKind::kNone);
  }
};

inline constexpr int kBlockThreads = 256;

struct KernelArguments {
  Append append;
  int tile_tokens;  // What one block copies. At most kBlockThreads.
  // For each row, how many of its tiles are stored. It starts at zero, and is null if no row can
  // have several tiles.
  unsigned* stored_tiles;
  device::FaultLog faults;
};

}  // namespace keel::attention::paging
