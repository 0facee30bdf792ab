#include "jpeg/nvjpeg/orient.h"

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "jpeg/nvjpeg/arguments.h"
#include "jpeg/orientation.h"

namespace keel::jpeg::nvjpeg {

jit::Source orient_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_jpeg_orient", "jpeg/nvjpeg", "orient", "kOrientThreads",
                            "OrientArguments", "orient", device);
}

void orient(const uint8_t* pixels, const Job& job, const runtime::Stream& stream) {
  const Header& header = job.header;
  const Placement placement = placement_of(job.orientation, header.width, header.height);
  const OrientArguments arguments{.source = pixels,
                                  .target = job.image,
                                  .channels = job.shape.channels,
                                  .height = header.height,
                                  .width = header.width,
                                  .origin = placement.origin,
                                  .x_step = placement.x_step,
                                  .y_step = placement.y_step};
  const int64_t blocks = ceil_div(int64_t{header.height} * header.width, kOrientThreads);
  jit::launch<orient_source>(std::monostate{},
                             {.blocks = static_cast<unsigned>(blocks), .threads = kOrientThreads},
                             stream, &arguments);
}

}  // namespace keel::jpeg::nvjpeg
