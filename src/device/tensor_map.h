// The driver's opaque CUtensorMap, for host and device code that does not include cuda.h.
#pragma once

namespace keel::device {

struct alignas(64) TensorMap {
  unsigned char opaque[128];  // NOLINT(*-avoid-c-arrays): NVRTC has no <array>.
};

// TMA cuts a box at its tensor's edges, but a sequence ends inside its tensor. So a ragged map has
// this many rows, of which a box takes the last few, and a dimension of offsets that says where
// they end. An outermost dimension, always at this index too, cancels the rows before them:
// together they move the address by 2^64 bytes, which is by none.
inline constexpr int kRaggedRows = 1 << 30;

// A box that takes every `step`-th row spans at most 256, so a tile of `rows` may need several.
constexpr unsigned rows_per_box(unsigned rows, unsigned step) {
  while (rows * step > 256) rows /= 2;
  return rows;
}

}  // namespace keel::device
