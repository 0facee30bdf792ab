// What the host and the orientation kernel agree on. NVRTC compiles this too.
#pragma once

namespace keel::jpeg::nvjpeg {

inline constexpr int kOrientThreads = 256;

struct OrientArguments {
  const unsigned char* source;
  unsigned char* target;
  int channels;
  int height;  // Of the source.
  int width;
  long long origin;  // These three are a Placement.
  long long x_step;
  long long y_step;
};

}  // namespace keel::jpeg::nvjpeg
