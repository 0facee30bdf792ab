// Between a dense FP8 weight and its packed form. A thread takes 32 columns of one row, which are
// 16 kept values and four bytes of positions. A warp takes 8 rows by 128 columns, whose positions
// are contiguous.
#pragma once

#include "device/arithmetic.cuh"
#include "device/fault.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/arguments.h"
#include "sparse/pattern.h"

namespace keel::sparse::cuda {

using namespace device;

inline constexpr int kGroupsPerThread = 8;

KEEL_DEVICE u8* byte_at(const Matrix& matrix, i64 row, i64 column) {
  return static_cast<u8*>(matrix.data) + row * matrix.row_stride + column * matrix.column_stride;
}

struct Piece {
  int row;
  int column;
  i64 meta_offset;  // In a contiguous meta tensor.
  bool exists;      // Padding included.

  KEEL_DEVICE explicit Piece(const PackingArguments& arguments) {
    const u32 steps = ceil_div(arguments.columns, kStepColumns);
    const int padded_rows = ceil_div(arguments.rows, kSlabRows) * kSlabRows;
    const u32 warp = blockIdx.x * (kPackingThreads / kWarpSize) + threadIdx.x / kWarpSize;
    row = warp / steps * 8 + lane_index() / 4;
    column = warp % steps * kStepColumns + lane_index() % 4 * 32;
    meta_offset = (i64{warp % steps} * padded_rows + row) * 16 + lane_index() % 4 * 4;
    exists = row < padded_rows;
  }
};

// The nibble for each set of non-zero positions.
constexpr u64 nibble_table() {
  u64 table = 0;
  for (u32 present = 1; present < 16; ++present) {
    u32 first = 0;
    while ((present >> first & 1) == 0) ++first;
    u32 second = first + 1;
    while (second < 3 && (present >> second & 1) == 0) ++second;
    table |= u64{first == 3 ? 3 << 2 : first | second << 2} << 4 * present;
  }
  return table;
}

KEEL_DEVICE void load_groups(const PackingArguments& arguments, const Piece& piece, u32* groups) {
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; i += 4) {
    const int column = piece.column + 4 * i;
    if (column >= arguments.columns) break;
    if (arguments.aligned) {
      const uint4 chunk = *reinterpret_cast<uint4*>(byte_at(arguments.weight, piece.row, column));
      groups[i] = chunk.x, groups[i + 1] = chunk.y, groups[i + 2] = chunk.z,
      groups[i + 3] = chunk.w;
      continue;
    }
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (column + j >= arguments.columns) break;
      groups[i + j / 4] |= u32{*byte_at(arguments.weight, piece.row, column + j)} << j % 4 * 8;
    }
  }
}

// The values and the positions are contiguous and aligned.
KEEL_DEVICE void compress(const PackingArguments& arguments) {
  constexpr u64 kNibbles = nibble_table();
  const Piece piece(arguments);
  if (!piece.exists) return;
  u32 groups[kGroupsPerThread] = {};
  if (piece.row < arguments.rows) load_groups(arguments, piece, groups);

  u32 kept[kGroupsPerThread / 2] = {};
  u32 nibbles = 0;
  u32 crowded = 0;
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    // One in each byte that is not a zero of either sign.
    const u32 flags = ((groups[i] & 0x7f7f7f7f) + 0x7f7f7f7f) >> 7 & 0x01010101;
    const u32 present = flags * 0x10204080 >> 28;
    const u32 nibble = kNibbles >> 4 * present & 15;
    const u32 pair =
        __byte_perm(groups[i] & flags * 0xff, 0, 0x4400 | nibble >> 2 << 4 | nibble % 4);
    kept[i / 2] |= pair << i % 2 * 16;
    nibbles |= nibble << 4 * i;
    crowded |= u32{__popc(present) > 2} << i;
  }

  *reinterpret_cast<u32*>(byte_at(arguments.meta, 0, piece.meta_offset)) = nibbles;
  if (piece.row < arguments.rows && piece.column < arguments.columns) {
    *reinterpret_cast<uint4*>(byte_at(arguments.values, piece.row, piece.column / 2)) = {
        kept[0], kept[1], kept[2], kept[3]};
  }
  if (crowded != 0 && arguments.fault != nullptr) {
    const u64 place = u64(piece.row) * arguments.columns + piece.column + 4 * (__ffs(crowded) - 1);
    // Looking first spares a dense weight an atomic from every thread.
    if (place < *static_cast<volatile u64*>(arguments.fault)) atomicMin(arguments.fault, place);
  }
}

// The values' rows, and the positions, are contiguous and aligned.
KEEL_DEVICE void decompress(const PackingArguments& arguments) {
  const Piece piece(arguments);
  if (piece.row >= arguments.rows || piece.column >= arguments.columns) return;
  const u32 nibbles = *reinterpret_cast<u32*>(byte_at(arguments.meta, 0, piece.meta_offset));
  const uint4 chunk =
      *reinterpret_cast<uint4*>(byte_at(arguments.values, piece.row, piece.column / 2));
  const u32 kept[] = {chunk.x, chunk.y, chunk.z, chunk.w};

  u32 groups[kGroupsPerThread];
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    const u32 nibble = nibbles >> 4 * i & 15;
    const u32 pair = kept[i / 2] >> i % 2 * 16;
    groups[i] = (pair & 0xff) << nibble % 4 * 8 | (pair >> 8 & 0xff)
                                                      << (nibble == 0 ? 1 : nibble / 4) * 8;
  }
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; i += 4) {
    const int column = piece.column + 4 * i;
    if (column >= arguments.columns) break;
    u8* to = byte_at(arguments.weight, piece.row, column);
    if (arguments.aligned) {
      *reinterpret_cast<uint4*>(to) = {groups[i], groups[i + 1], groups[i + 2], groups[i + 3]};
      continue;
    }
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (column + j < arguments.columns) to[j] = u8(groups[i + j / 4] >> j % 4 * 8);
    }
  }
}

// A block takes 16 rows by 128 columns, and a thread the eight columns of one byte of positions.
template <class Bits>
KEEL_DEVICE void apply_pattern(const PatternArguments& arguments) {
  struct alignas(16) Run {
    Bits elements[8];
  };
  const u32 steps = ceil_div(arguments.columns, kStepColumns);
  const int row = blockIdx.x / steps * kPatternRows + threadIdx.x / kChunkBytes;
  const int column = blockIdx.x % steps * kStepColumns + threadIdx.x % kChunkBytes * 8;
  if (row >= arguments.rows || column >= arguments.columns) return;
  const i64 meta_rows = ceil_div(arguments.rows, kSlabRows) * kSlabRows;
  const i64 place =
      (blockIdx.x % steps * meta_rows + row) * kChunkBytes + threadIdx.x % kChunkBytes;
  const u32 kept = kept_columns(arguments.meta[place]);

  const Matrix& weight = arguments.weight;
  const Bits* from = static_cast<const Bits*>(weight.data) + row * weight.row_stride;
  Bits* to = static_cast<Bits*>(arguments.output) + i64{row} * arguments.columns + column;
  if (arguments.aligned) {
    Run run = *reinterpret_cast<const Run*>(from + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) run.elements[i] = (kept >> i & 1) != 0 ? run.elements[i] : 0;
    *reinterpret_cast<Run*>(to) = run;
    return;
  }
  for (int i = 0; i < 8 && column + i < arguments.columns; ++i) {
    to[i] = (kept >> i & 1) != 0 ? from[(column + i) * weight.column_stride] : 0;
  }
}

// A thread looks for values past the last column among the last 16 of a row, in any layout.
KEEL_DEVICE void check_width(const WidthArguments& arguments) {
  const int row = blockIdx.x * kPackingThreads + threadIdx.x;
  if (row >= arguments.rows) return;
  const int meta_rows = ceil_div(arguments.rows, kSlabRows) * kSlabRows;
  const int meta_columns = ceil_div(arguments.columns, kStepColumns) * kChunkBytes;
  for (int start = arguments.columns / 4 * 4; start < ceil_div(arguments.columns, 32) * 32;
       start += 4) {
    const i64 place =
        (i64{start / kStepColumns} * meta_rows + row) * kChunkBytes + start % kStepColumns / 8;
    const u32 nibble =
        *byte_at(arguments.meta, place / meta_columns, place % meta_columns) >> start % 8 & 15;
    const u32 positions[2] = {nibble % 4, nibble == 0 ? 1 : nibble / 4};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool is_zero = (*byte_at(arguments.values, row, start / 2 + i) & 0x7f) == 0;
      if (const int column = start + positions[i]; !is_zero && column >= arguments.columns) {
        report(arguments.faults, FaultKind::kWidth, column, arguments.columns);
      }
    }
  }
}

// Copies bytes from any layout, a row to a block, and fills each row's last chunk with zeros.
KEEL_DEVICE void copy_rows(const CopyArguments& arguments) {
  const int padded = ceil_div(arguments.columns, kChunkBytes) * kChunkBytes;
  for (int column = threadIdx.x; column < padded; column += kPackingThreads) {
    *byte_at(arguments.to, blockIdx.x, column) =
        column < arguments.columns ? *byte_at(arguments.from, blockIdx.x, column) : 0;
  }
}

}  // namespace keel::sparse::cuda
