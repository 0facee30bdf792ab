// Copies a scan's entropy-coded data without its stuffed bytes and restart markers. The bytes have
// to be copied to pinned memory anyway, and this tells the host where the scan really ends.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "jpeg/cuda/arguments.h"
#include "jpeg/cuda/samples.h"
#include "jpeg/header.h"
#include "keel/jpeg.h"

namespace keel::jpeg::cuda {

inline constexpr size_t kUnstuffedAtOnce = 4 << 10;

// Is told now and then how far the bytes are written through. It goes back where some are
// withdrawn.
using Progress = std::function<void(const uint8_t* end)>;

// `stream` is aligned to 16 bytes, and has room for all of `data` and kStreamPadding. Fills
// `intervals`, which has an entry for each one that the header promises and one more. Throws
// BadFile if the markers between them are not the promised ones. Anything may follow the last.
Samples unstuff(const Scan& scan, File data, uint8_t* stream, std::span<Interval> intervals,
                unsigned piece_bits, const Progress& progress = {});

}  // namespace keel::jpeg::cuda
