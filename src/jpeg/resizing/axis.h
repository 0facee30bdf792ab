// The antialiased filters along one axis. The bilinear one is a triangle that reaches one pixel of
// the coarser grid to each side, and the bicubic one reaches two. Positions are whole numbers of
// steps of 1 / (2 * sources * targets), so every back end has the same weights. NVRTC compiles this
// too.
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
  bool is_cubic;

  // From `first` up to `end`. The caller divides by the weights' sum.
  constexpr float weight(int source) const {
    const int offset = (2 * source + 1) * half_pixel - center;
    const int distance = offset < 0 ? -offset : offset;
    if (!is_cubic) return static_cast<float>(reach - distance);
    // Keys' cubic with a = -0.5, as in Pillow and in torch's antialiased filter.
    const float x = static_cast<float>(2 * distance) / static_cast<float>(reach);
    return x < 1 ? (1 - x) * (1 + x * (1 - 1.5F * x)) : 0.5F * (1 - x) * (2 - x) * (2 - x);
  }
};

struct Axis {
  unsigned sources;
  unsigned targets;
  bool is_cubic = false;

  constexpr Taps taps(unsigned target) const {
    const unsigned center = (2 * target + 1) * sources;
    const unsigned reach = (is_cubic ? 4 : 2) * (sources > targets ? sources : targets);
    const unsigned first = center < reach ? 0 : (center - reach + targets) / (2 * targets);
    const unsigned end = (center + reach + targets - 1) / (2 * targets);
    return {.first = static_cast<int>(first),
            .end = static_cast<int>(end < sources ? end : sources),
            .center = static_cast<int>(center),
            .reach = static_cast<int>(reach),
            .half_pixel = static_cast<int>(targets),
            .is_cubic = is_cubic};
  }
};

}  // namespace keel::jpeg::resizing
