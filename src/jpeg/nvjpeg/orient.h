// EXIF orientation for the images that nvJPEG decoded as they are stored.
#pragma once

#include <cstdint>
#include <variant>

#include "jit/compile.h"
#include "jpeg/decoder.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::jpeg::nvjpeg {

jit::Source orient_source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

// Fills the job's image from `pixels`.
void orient(const uint8_t* pixels, const Job& job, const runtime::Stream& stream);

}  // namespace keel::jpeg::nvjpeg
