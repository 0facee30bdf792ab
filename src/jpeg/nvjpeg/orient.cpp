#include "jpeg/nvjpeg/orient.h"

#include <fmt/format.h>

#include <string>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "jpeg/nvjpeg/arguments.h"
#include "jpeg/orientation.h"

namespace keel::jpeg::nvjpeg {

jit::Source orient_source(const runtime::DeviceInfo& device) {
  const std::string name = "keel_jpeg_orient";
  return {.name = name,
          .text = fmt::format(
              "#include \"jpeg/nvjpeg/orient.cuh\"\n\nnamespace keel::jpeg::nvjpeg {{\n{}\n}}\n",
              jit::entry_point(name, "kOrientThreads", "OrientArguments", "orient(arguments)")),
          .architecture = fmt::format("sm_{}{}", device.major, device.minor)};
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
  jit::kernel_of(orient_source(runtime::device_info(stream.device)), stream.device)
      .launch({.blocks = static_cast<unsigned>(blocks), .threads = kOrientThreads}, stream,
              &arguments);
}

}  // namespace keel::jpeg::nvjpeg
