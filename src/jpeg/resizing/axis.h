// The antialiased bilinear filter along one axis: a triangle that reaches one pixel of the coarser
// grid to each side. Positions are whole numbers of steps of 1 / (2 * sources * targets), so every
// back end has the same weights. NVRTC compiles this too.
#pragma once

namespace keel::jpeg::resizing {

// They keep positions below 2^31.
inline constexpr int kMaxSources = 65535;
inline constexpr int kMaxTargets = 16384;

// The source pixels from `first` up to `end` that make one target pixel.
struct Taps {
  int first;
  int end;
  int center;
  int reach;
  int half_pixel;

  // Positive from `first` up to `end`. The caller divides by the weights' sum.
  constexpr float weight(int source) const {
    const int distance = (2 * source + 1) * half_pixel - center;
    return static_cast<float>(reach - (distance < 0 ? -distance : distance));
  }
};

struct Axis {
  unsigned sources;
  unsigned targets;

  constexpr Taps taps(unsigned target) const {
    const unsigned center = (2 * target + 1) * sources;
    const unsigned reach = 2 * (sources > targets ? sources : targets);
    const unsigned first = center < reach ? 0 : (center - reach + targets) / (2 * targets);
    const unsigned end = (center + reach + targets - 1) / (2 * targets);
    return {.first = static_cast<int>(first),
            .end = static_cast<int>(end < sources ? end : sources),
            .center = static_cast<int>(center),
            .reach = static_cast<int>(reach),
            .half_pixel = static_cast<int>(targets)};
  }
};

}  // namespace keel::jpeg::resizing
