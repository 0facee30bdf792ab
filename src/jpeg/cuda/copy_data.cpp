// Compiled for each instruction set. One is picked at run time.
#include "jpeg/cuda/copy_data.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jpeg/cuda/copy_data.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace keel::jpeg::cuda::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Both sides are cold, and the processor's own prefetcher stops at every page.
constexpr int kAhead = 2048;

void copy(File& data, uint8_t*& stream) {
  const hn::ScalableTag<uint8_t> bytes;
  const auto lanes = static_cast<intptr_t>(hn::Lanes(bytes));
  const uint8_t* in = data.data();
  const uint8_t* const end = in + data.size();
  uint8_t* out = stream;
  for (;;) {
    while (end - in >= lanes) {
      __builtin_prefetch(in + kAhead);
      __builtin_prefetch(out + kAhead, /*for writing*/ 1);
      const auto vector = hn::LoadU(bytes, in);
      hn::StoreU(vector, bytes, out);
      const auto escapes = hn::Eq(vector, hn::Set(bytes, kEscape));
      if (!hn::AllFalse(bytes, escapes)) {
        const intptr_t plain = hn::FindFirstTrue(bytes, escapes);
        in += plain;
        out += plain;
        break;
      }
      in += lanes;
      out += lanes;
    }
    while (in != end && *in != kEscape) *out++ = *in++;
    if (end - in < 2 || in[1] != 0) break;
    *out++ = kEscape;
    in += 2;
  }
  data = {in, end};
  stream = out;
}

}  // namespace keel::jpeg::cuda::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::jpeg::cuda {

HWY_EXPORT(copy);

void copy_data(File& data, uint8_t*& stream) { HWY_DYNAMIC_DISPATCH(copy)(data, stream); }

}  // namespace keel::jpeg::cuda
#endif
