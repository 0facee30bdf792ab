// The back end on AMD's rocJPEG. It uses nothing of CUDA, so every build has it.
#pragma once

#include <memory>

#include "jpeg/decoder.h"
#include "keel/context.h"

namespace keel::jpeg::rocjpeg {

// What this back end writes at a job's `image`.
Planes planes_of(const Job& job);

// Where rocJPEG is missing or cannot start, the decoder throws if the options ask for it by name,
// and otherwise passes every file on.
std::unique_ptr<Decoder> make_decoder(const Options& options, const Context& context);

}  // namespace keel::jpeg::rocjpeg
