// The conversions of a pixel that libjpeg-turbo leaves to its caller. NVRTC compiles this too, so
// it includes nothing.
#pragma once

namespace keel::jpeg {

// A file holds CMYK inverted, so a primary is its sample scaled by black's. The rounding is
// Pillow's and torchvision's.
constexpr unsigned char primary_of(int sample, int black) {
  return black - (black * (255 - sample) + 127) / 255;
}

// BT.601 in 16-bit fixed point.
constexpr unsigned char luma_of(int red, int green, int blue) {
  return (19595 * red + 38470 * green + 7471 * blue + (1 << 15)) >> 16;
}

}  // namespace keel::jpeg
