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
constexpr int kAhead = 4096;

constexpr int kStep = 64;  // A word has a bit for each of its bytes.
using Bytes = hn::CappedTag<uint8_t, kStep>;

HWY_INLINE uint64_t places_of(uint8_t value, const uint8_t* in) {
  uint64_t places = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < kStep; i += hn::Lanes(Bytes())) {
    uint64_t bits = 0;
    hn::StoreMaskBits(Bytes(), hn::Eq(hn::LoadU(Bytes(), in + i), hn::Set(Bytes(), value)),
                      reinterpret_cast<uint8_t*>(&bits));
    places |= bits << i;
  }
  return places;
}

HWY_INLINE void copy_step(const uint8_t* in, uint8_t* out) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kStep; i += hn::Lanes(Bytes())) {
    hn::StoreU(hn::LoadU(Bytes(), in + i), Bytes(), out + i);
  }
}

// What follows each dropped byte is copied again, one place earlier. The first turn is taken even
// with nothing to drop, since a fifth of a photograph's steps would mispredict that branch.
HWY_INLINE void copy_step_without(uint64_t dropped, const uint8_t* in, uint8_t*& out) {
  copy_step(in, out);
  do {
    const int place = std::countr_zero(dropped);
    copy_step(in + place + 1, out + place);
    out -= dropped != 0 ? 1 : 0;
    dropped &= dropped - 1;
  } while (dropped != 0);
}

// Copies up to an escape that is not stuffed, or to about `stop`. It may read two steps past
// that. Returns whether a step was all zeros.
HWY_INLINE bool copy_steps(const uint8_t*& in, const uint8_t* stop, uint8_t*& out) {
  bool saw_zeros = false;
  uint64_t open_escape = 0;  // At the end of the last step.
  for (; in < stop; in += kStep, out += kStep) {
    __builtin_prefetch(in + kAhead);
    __builtin_prefetch(out + kAhead, /*for writing*/ 1);
    const uint64_t escapes = places_of(kEscape, in);
    const uint64_t zeros = places_of(0, in);
    const uint64_t escaped = escapes << 1 | open_escape;
    if (const uint64_t codes = escaped & ~zeros; codes != 0) [[unlikely]] {
      copy_step_without(escaped & (codes - 1) & ~codes, in, out);
      in += std::countr_zero(codes) - 1;
      out += std::countr_zero(codes) - 1;
      return saw_zeros;
    }
    copy_step_without(escaped, in, out);
    saw_zeros |= ~zeros == 0;
    open_escape = escapes >> (kStep - 1);
  }
  in -= open_escape;
  out -= open_escape;
  return saw_zeros;
}

Copied copy(File& data, uint8_t*& stream, size_t enough) {
  const uint8_t* in = data.data();
  const uint8_t* const end = in + data.size();
  const size_t in_steps = data.size() - std::min<size_t>(data.size(), 2 * kStep);
  const uint8_t* const stop = in + std::min(in_steps, enough);
  uint8_t* out = stream;
  int marker = kNoMarker;
  bool saw_zeros = false;
  for (;;) {
    saw_zeros |= copy_steps(in, stop, out);
    if (in >= stop && enough < in_steps) break;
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

Copied copy_to_marker(File& data, uint8_t*& stream, size_t enough) {
  return HWY_DYNAMIC_DISPATCH(copy)(data, stream, enough);
}

}  // namespace keel::jpeg
#endif
