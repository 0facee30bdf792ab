// The back end on NVIDIA's nvJPEG.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "jpeg/decoder.h"
#include "keel/context.h"

namespace keel::jpeg::nvjpeg {

// A path or soname to try before the system's. It has no effect once the library is open.
void prefer_library(std::string library);

// How many images the hardware engines have decoded in this process.
int64_t hardware_image_count();

// Opens no library until it is started, so `why_not` can be asked anywhere.
std::unique_ptr<Decoder> make_decoder(int device, const Context& context);

}  // namespace keel::jpeg::nvjpeg
