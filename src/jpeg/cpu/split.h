// The one loop of the CPU back end that every colour photograph passes through.
#pragma once

#include <cstdint>

namespace keel::jpeg::cpu {

// Sample c of pixel x goes to planes[c * plane_step + x].
void split_pixels(const uint8_t* pixels, int64_t count, int samples, uint8_t* planes,
                  int64_t plane_step);

}  // namespace keel::jpeg::cpu
