// Compiled for each instruction set. One is picked at run time.
#include "jpeg/cpu/split.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jpeg/cpu/split.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace keel::jpeg::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void split(const uint8_t* pixels, int64_t count, int samples, uint8_t* planes, int64_t plane_step) {
  // Wider vectors can lower the clock, and with it the pace of the Huffman decoder around this.
  const hn::CappedTag<uint8_t, 32> bytes;
  const auto lanes = static_cast<int64_t>(hn::Lanes(bytes));
  if (samples == 3 && count >= lanes) {
    for (int64_t next = 0; next < count; next += lanes) {
      const int64_t x = HWY_MIN(next, count - lanes);  // The last vector overlaps the one before.
      hn::Vec<decltype(bytes)> red, green, blue;       // NOLINT(*-isolate-declaration)
      hn::LoadInterleaved3(bytes, pixels + 3 * x, red, green, blue);
      hn::StoreU(red, bytes, planes + x);
      hn::StoreU(green, bytes, planes + plane_step + x);
      hn::StoreU(blue, bytes, planes + 2 * plane_step + x);
    }
    return;
  }
  for (int sample = 0; sample < samples; ++sample) {
    for (int64_t x = 0; x < count; ++x) {
      planes[sample * plane_step + x] = pixels[x * samples + sample];
    }
  }
}

}  // namespace keel::jpeg::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::jpeg::cpu {

HWY_EXPORT(split);

void split_pixels(const uint8_t* pixels, int64_t count, int samples, uint8_t* planes,
                  int64_t plane_step) {
  HWY_DYNAMIC_DISPATCH(split)(pixels, count, samples, planes, plane_step);
}

}  // namespace keel::jpeg::cpu
#endif
