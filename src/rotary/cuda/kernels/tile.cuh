// A block turns one tile: up to `tile_rows` consecutive tokens.
//
// 1. Each thread finds one token's position, and leaves it in shared memory. A barrier follows.
// 2. The threads share out the runs of the tile's heads. A thread reads both sides of its pairs
//    before it writes either, and no other thread touches them, so the output may be the input.
//
// It uses no PTX, so that the host can run it in tests. `Format` has the types Element and Angle,
// the constants kRun and kInterleaved, and `round`, from a float to an Element.
#pragma once

#include "device/basics.cuh"
#include "device/fault.cuh"
#include "rotary/arguments.h"

namespace keel::rotary::cuda {

using device::i64;
using device::u32;

template <class T, int kCount>
struct alignas(kCount == 1 ? sizeof(T) : 16) Run {
  T at[kCount];  // NOLINT(*-avoid-c-arrays)
};

inline constexpr int kUnturned = -1;
inline constexpr int kOutsideTables = -2;

struct Token {
  i64 from;
  i64 to;
  int position;  // Or one of the two constants above.
};

template <class Format>
KEEL_DEVICE auto angles_at(const Table& table, int position, int pair) {
  using Angle = typename Format::Angle;
  const Angle* first = static_cast<const Angle*>(table.data) + position * table.position_stride +
                       pair * table.pair_stride;
  return *reinterpret_cast<const Run<Angle, Format::kRun>*>(first);
}

// `low` and `high` hold the run's pairs: one side each, or with kInterleaved half of the pairs.
template <class Format, class Values>
KEEL_DEVICE void turn(const Rotation& rotation, int position, int pair, Values& low, Values& high) {
  constexpr int kRun = Format::kRun;
  const auto feature = [&](int i) -> auto& { return (i < kRun ? low : high).at[i % kRun]; };
  if (position == kOutsideTables) {
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) feature(i) = Format::round(device::kNaN);
    return;
  }
  const auto cosines = angles_at<Format>(rotation.cos, position, pair);
  const auto sines = angles_at<Format>(rotation.sin, position, pair);
  const float sign = rotation.conjugate ? -1 : 1;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    auto& first = feature(Format::kInterleaved ? 2 * i : i);
    auto& second = feature(Format::kInterleaved ? 2 * i + 1 : kRun + i);
    const auto x = static_cast<float>(first);
    const auto y = static_cast<float>(second);
    const auto cosine = static_cast<float>(cosines.at[i]);
    const float sine = sign * static_cast<float>(sines.at[i]);
    first = Format::round(x * cosine - y * sine);
    second = Format::round(x * sine + y * cosine);
  }
}

// A head's `place` counts its pairs, and then the features that are copied.
template <class Format>
KEEL_DEVICE void move_run(const Rotation& rotation, const Token& token, int head, int place) {
  using Element = typename Format::Element;
  using Values = Run<Element, Format::kRun>;
  const auto run_at = [&](const Features& x, i64 start, int feature) -> Values& {
    return *reinterpret_cast<Values*>(static_cast<Element*>(x.data) + start + head * x.head_stride +
                                      feature * x.feature_stride);
  };
  if (place >= rotation.pairs) {
    const int feature = rotation.pairs + place;
    run_at(rotation.to, token.to, feature) = run_at(rotation.from, token.from, feature);
    return;
  }
  const int low_feature = Format::kInterleaved ? 2 * place : place;
  const int high_feature = low_feature + (Format::kInterleaved ? Format::kRun : rotation.pairs);
  Values low = run_at(rotation.from, token.from, low_feature);
  Values high = run_at(rotation.from, token.from, high_feature);
  if (head < rotation.turned_heads && token.position != kUnturned) {
    turn<Format>(rotation, token.position, place, low, high);
  }
  run_at(rotation.to, token.to, low_feature) = low;
  run_at(rotation.to, token.to, high_feature) = high;
}

// `report` takes a Fault.
template <class Format, class Report>
KEEL_DEVICE void rotate_tile(const KernelArguments& arguments, const Report& report) {
  __shared__ Token tokens[kBlockThreads];  // NOLINT(*-avoid-c-arrays)
  const Rotation& rotation = arguments.rotation;
  const auto passes = [&](const Fault& fault) {
    if (fault.kind != FaultKind::kNone) report(fault);
    return fault.kind == FaultKind::kNone;
  };
  if (blockIdx.x == 0 && rotation.cu_seq.exists()) {
    for (i64 index = threadIdx.x; index <= rotation.sequences; index += kBlockThreads) {
      passes(rotation.check_boundary(static_cast<int>(index)));
    }
  }

  const i64 first_row = i64{blockIdx.x} * arguments.tile_rows;
  const auto rows = static_cast<u32>(min(i64{arguments.tile_rows}, rotation.rows - first_row));
  if (threadIdx.x < rows) {
    const i64 row = first_row + threadIdx.x;
    const Position position = rotation.position_of(row);
    const int turned = position.is_padding ? kUnturned : static_cast<int>(position.value);
    tokens[threadIdx.x] = {rotation.from.start_of(row, rotation.tokens),
                           rotation.to.start_of(row, rotation.tokens),
                           passes(rotation.check(position)) ? turned : kOutsideTables};
  }
  __syncthreads();

  const u32 runs = (rotation.pairs + rotation.copied_features) / Format::kRun;
  const u32 heads = rotation.heads;
  for (u32 i = threadIdx.x; i < rows * heads * runs; i += kBlockThreads) {
    move_run<Format>(rotation, tokens[i / runs / heads], static_cast<int>(i / runs % heads),
                     static_cast<int>(i % runs * Format::kRun));
  }
}

}  // namespace keel::rotary::cuda
