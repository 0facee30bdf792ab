// The decoder's kernels as one module, for any GPU.
#pragma once

#include "jit/compile.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::jpeg::cuda {

inline constexpr const char* kIndexKernel = "keel_jpeg_index";
inline constexpr const char* kBlocksKernel = "keel_jpeg_blocks";
inline constexpr const char* kTransformKernel = "keel_jpeg_transform";
inline constexpr const char* kColorKernel = "keel_jpeg_color";

jit::Source decoder_source(const runtime::DeviceInfo& device);

struct Kernels {
  runtime::Kernel index;
  runtime::Kernel blocks;
  runtime::Kernel transform;
  runtime::Kernel color;
};

Kernels kernels_on(int device);

}  // namespace keel::jpeg::cuda
