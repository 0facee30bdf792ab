// A checked call, as both back ends take it. NVRTC compiles this too, so it uses no standard
// header.
#pragma once

namespace keel::jpeg::resizing {

inline constexpr int kChannels = 3;
inline constexpr int kBlockThreads = 256;  // On a GPU, each for one column of the batch.

struct Region {
  const unsigned char* corner;  // Its first red value.
  long long plane_stride;
  long long row_stride;
  unsigned height;
  unsigned width;
  bool flip;
};

struct Arguments {
  const Region* regions;
  void* batch;
  unsigned height;
  unsigned width;
  unsigned band_rows = 1;  // Those that a block makes, on a GPU.
  bool has_channels_last;
  float scale[kChannels];  // NOLINT(*-avoid-c-arrays)
  float shift[kChannels];  // NOLINT(*-avoid-c-arrays)
};

}  // namespace keel::jpeg::resizing
