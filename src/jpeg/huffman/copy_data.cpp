// Compiled for each instruction set. One is picked at run time.
#include "jpeg/huffman/copy_data.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jpeg/huffman/copy_data.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace keel::jpeg::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr uint8_t kEscape = 0xff;

// Both sides are cold, and the processor's own prefetcher stops at every page.
constexpr int kAhead = 2048;

Copied copy(File& data, uint8_t*& stream) {
  const hn::ScalableTag<uint8_t> bytes;
  const auto lanes = static_cast<intptr_t>(hn::Lanes(bytes));
  const uint8_t* in = data.data();
  const uint8_t* const end = in + data.size();
  uint8_t* out = stream;
  int marker = kNoMarker;
  bool saw_zeros = false;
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
      saw_zeros |= hn::AllTrue(bytes, hn::Eq(vector, hn::Zero(bytes)));
      in += lanes;
      out += lanes;
    }
    while (in != end && *in != kEscape) *out++ = *in++;
    while (in != end && *in == kEscape) ++in;  // And any fill bytes.
    if (in == end) break;
    marker = *in++;
    if (marker != 0) break;
    *out++ = kEscape;
  }
  data = {in, end};
  stream = out;
  return {marker, saw_zeros};
}

}  // namespace keel::jpeg::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::jpeg {

HWY_EXPORT(copy);

Copied copy_to_marker(File& data, uint8_t*& stream) {
  return HWY_DYNAMIC_DISPATCH(copy)(data, stream);
}

}  // namespace keel::jpeg
#endif
