// A stage of the operands in shared memory: how a block fills it, and how a warp reads it.
#pragma once

#include "device/memory.cuh"
#include "device/mma.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/kernels/output.cuh"
#include "sparse/sm80/arguments.h"
#include "sparse/sm80/kernels/layout.cuh"

namespace keel::sparse::sm80 {

inline constexpr int kSpanColumns = 64;
inline constexpr int kSpansPerStep = kStepColumns / kSpanColumns;

// One step for each of the block's splits.
template <Tiling kTiling, Method kMethod>
struct Stage {
  static constexpr int kColumns = kTiling.splits * kStepColumns;
  static constexpr int kInputBytes = kMethod == Method::kWidenedAhead ? 2 : 1;

  ByteTile<kTiling.features(), kColumns / 2> values;
  ByteTile<kTiling.tokens(), kColumns * kInputBytes> input;
  ByteTile<kTiling.splits, kTiling.features() * kChunkBytes> meta;

  // The upper and the lower row of the span's first run, and then of its second.
  KEEL_DEVICE uint4 load_values(u32 first_feature, u32 span) const {
    const u32 lane = lane_index();
    return load_fragments(values.at(first_feature, lane % 16, 2 * span + lane / 16));
  }

  // Of row g of the eight from `first_feature`, and of the span's run t / 2.
  KEEL_DEVICE u32 load_positions(u32 first_feature, u32 span) const {
    const u32 lane = lane_index();
    const uint4* eight_rows = &meta.at(0, span / kSpansPerStep, lane / 4) + first_feature;
    return reinterpret_cast<const u32*>(eight_rows)[span % kSpansPerStep * 2 + lane / 2 % 2];
  }

  // 64 bytes of eight tokens.
  KEEL_DEVICE uint4 load_input(u32 first_token, u32 first_chunk) const {
    const u32 lane = lane_index();
    return load_fragments(input.at(first_token, lane % 8, first_chunk + lane / 8));
  }

  // Half t / 2 of a chunk of token g.
  KEEL_DEVICE uint2 load_input_groups(u32 first_token, u32 chunk) const {
    const u32 lane = lane_index();
    return reinterpret_cast<const uint2*>(&input.at(first_token, lane / 4, chunk))[lane / 2 % 2];
  }
};

// A thread's part in copying a window of a matrix, which moves from stage to stage.
template <class Tile, int kThreads>
class Window {
  static constexpr int kRowsAtOnce = kThreads / Tile::kChunks;
  static_assert(kThreads % Tile::kChunks == 0);
  static_assert(Tile::kHeight % kRowsAtOnce == 0 || Tile::kHeight < kRowsAtOnce);

 public:
  KEEL_DEVICE Window(const Matrix& matrix, int first_row, int rows, int first_chunk, int chunks)
      : stride_(matrix.row_stride),
        from_(static_cast<const u8*>(matrix.data) + (first_row + row()) * stride_ +
              i64{first_chunk + chunk()} * kChunkBytes),
        rows_left_(rows - first_row - int(row())),
        chunks_left_(chunks - first_chunk - int(chunk())) {}

  // What lies outside the matrix becomes zeros.
  KEEL_DEVICE void start_copies(Tile& tile) const {
    if (row() >= Tile::kHeight) return;
#pragma unroll
    for (int i = 0; i < Tile::kHeight; i += kRowsAtOnce) {
      start_copy<kChunkBytes>(i < rows_left_ && chunks_left_ > 0,
                              shared_address(&tile.at(i / 8 * 8, i % 8 + row(), chunk())),
                              from_ + i * stride_);
    }
  }

  KEEL_DEVICE void move_right() {
    from_ += Tile::kChunks * kChunkBytes;
    chunks_left_ -= Tile::kChunks;
  }

  KEEL_DEVICE void move_down() {
    from_ += Tile::kHeight * stride_;
    rows_left_ -= Tile::kHeight;
  }

 private:
  KEEL_DEVICE static u32 row() { return threadIdx.x / Tile::kChunks % kRowsAtOnce; }
  KEEL_DEVICE static u32 chunk() { return threadIdx.x % Tile::kChunks; }

  const i64 stride_;
  const u8* from_;
  int rows_left_;
  int chunks_left_;
};

template <Tiling kTiling, Method kMethod>
class StageLoader {
  using Buffer = Stage<kTiling, kMethod>;

 public:
  KEEL_DEVICE StageLoader(const LinearArguments& arguments, Corner corner)
      : values_(arguments.values, corner.weight_row(), corner.group_row + arguments.features, 0,
                ceil_div<u32>(arguments.columns, kRunColumns)),
        meta_(arguments.meta, 0, ceil_div<u32>(arguments.columns, kStepColumns),
              corner.weight_row(), corner.group_row + arguments.features),
        input_(arguments.input, corner.token, corner.end_token, 0,
               kMethod == Method::kWidenedAhead ? 4 * ceil_div<u32>(arguments.columns, kRunColumns)
                                                : ceil_div<u32>(arguments.columns, kChunkBytes)) {}

  // One group of copies. Past the last column they read nothing.
  KEEL_DEVICE void start_next(Buffer& stage) {
    values_.start_copies(stage.values);
    meta_.start_copies(stage.meta);
    input_.start_copies(stage.input);
    commit_copies();
    values_.move_right();
    meta_.move_down();
    input_.move_right();
  }

 private:
  Window<decltype(Buffer::values), kTiling.threads()> values_;
  Window<decltype(Buffer::meta), kTiling.threads()> meta_;
  Window<decltype(Buffer::input), kTiling.threads()> input_;
};

}  // namespace keel::sparse::sm80
