// The decoder's kernels as one module, for any GPU.
#pragma once

#include <string>

#include "jit/compile.h"

namespace keel::jpeg::cuda {

inline constexpr const char* kIndexKernel = "keel_jpeg_index";
inline constexpr const char* kBlocksKernel = "keel_jpeg_blocks";
inline constexpr const char* kColorKernel = "keel_jpeg_color";

jit::Source decoder_source(std::string architecture);

}  // namespace keel::jpeg::cuda
