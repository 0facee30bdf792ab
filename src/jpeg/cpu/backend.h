// The back end on libjpeg-turbo. It declines no file.
#pragma once

#include <memory>

#include "jpeg/decoder.h"
#include "keel/context.h"

namespace keel::jpeg::cpu {

// The images are on the options' device. All of its work is done in `finish`.
std::unique_ptr<Decoder> make_decoder(const Options& options, const Context& context);

}  // namespace keel::jpeg::cpu
