// Our own GPU decoder. docs/internals/jpeg-cuda.md explains it.
#pragma once

#include <memory>

#include "jpeg/decoder.h"
#include "keel/context.h"

namespace keel::jpeg::cuda {

// Touches no GPU until it is started, so `why_not` can be asked anywhere.
std::unique_ptr<Decoder> make_decoder(int device, const Context& context);

}  // namespace keel::jpeg::cuda
