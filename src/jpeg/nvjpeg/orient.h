// EXIF orientation for the images that nvJPEG decoded as they are stored.
#pragma once

#include <cstdint>

#include "jit/compile.h"
#include "jpeg/decoder.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::jpeg::nvjpeg {

jit::Source orient_source(const runtime::DeviceInfo& device);

// Fills the job's image from `pixels`.
void orient(const uint8_t* pixels, const Job& job, const runtime::Stream& stream);

}  // namespace keel::jpeg::nvjpeg
