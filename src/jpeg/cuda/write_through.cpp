// Compiled for each instruction set. One is picked at run time.
#include "jpeg/cuda/write_through.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jpeg/cuda/write_through.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace keel::jpeg::cuda::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void stream_out(std::span<const uint8_t> bytes, uint8_t* target) {
  const hn::CappedTag<uint8_t, 16> part;
#pragma GCC unroll 4
  for (size_t i = 0; i < bytes.size(); i += hn::Lanes(part)) {
    hn::Stream(hn::LoadU(part, &bytes[i]), part, target + i);
  }
}

}  // namespace keel::jpeg::cuda::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include <hwy/cache_control.h>

namespace keel::jpeg::cuda {

HWY_EXPORT(stream_out);

void write_through(std::span<const uint8_t> bytes, uint8_t* target) {
  HWY_DYNAMIC_DISPATCH(stream_out)(bytes, target);
}

void finish_writing_through() { hwy::FlushStream(); }

}  // namespace keel::jpeg::cuda
#endif
