// The driver's opaque CUtensorMap, for host and device code that does not include cuda.h.
#pragma once

namespace keel::device {

struct alignas(64) TensorMap {
  unsigned char opaque[128];  // NOLINT(*-avoid-c-arrays): NVRTC has no <array>.
};

// A box that takes every `step`-th row spans at most 256, so a tile of `rows` may need several.
constexpr unsigned rows_per_box(unsigned rows, unsigned step) {
  while (rows * step > 256) rows /= 2;
  return rows;
}

}  // namespace keel::device
