// Compiled for each instruction set. One is picked at run time.
#include "jpeg/huffman/copy_data.h"

#include <algorithm>
#include <bit>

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

// Copies whole vectors up to an escape that is not stuffed, or nearly to the end. Returns whether
// one was all zeros. A periodic picture may have an escape every few bytes, so a vector's are found
// at once, and what follows each is copied again, one place earlier.
HWY_INLINE bool copy_vectors(const uint8_t*& in, const uint8_t* end, uint8_t*& out) {
  const hn::CappedTag<uint8_t, 64> bytes;
  const auto lanes = static_cast<intptr_t>(hn::Lanes(bytes));
  bool saw_zeros = false;
  while (end - in > 2 * lanes) {
    __builtin_prefetch(in + kAhead);
    __builtin_prefetch(out + kAhead, /*for writing*/ 1);
    const auto vector = hn::LoadU(bytes, in);
    hn::StoreU(vector, bytes, out);
    saw_zeros |= hn::AllTrue(bytes, hn::Eq(vector, hn::Zero(bytes)));
    uint64_t escapes = 0;
    hn::StoreMaskBits(bytes, hn::Eq(vector, hn::Set(bytes, kEscape)),
                      reinterpret_cast<uint8_t*>(&escapes));
    intptr_t taken = lanes;
    for (; escapes != 0; escapes &= escapes - 1) {
      const intptr_t place = std::countr_zero(escapes);
      if (in[place + 1] != 0) {
        in += place;
        out += place;
        return saw_zeros;
      }
      hn::StoreU(hn::LoadU(bytes, in + place + 2), bytes, out + place + 1);
      --out;
      taken = std::max(lanes, place + 2);
    }
    in += taken;
    out += taken;
  }
  return saw_zeros;
}

Copied copy(File& data, uint8_t*& stream) {
  const uint8_t* in = data.data();
  const uint8_t* const end = in + data.size();
  uint8_t* out = stream;
  int marker = kNoMarker;
  bool saw_zeros = false;
  for (;;) {
    saw_zeros |= copy_vectors(in, end, out);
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
