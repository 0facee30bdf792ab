// Tells the index kernel where to start in the parts of a stream that repeat themselves.
//
// The kernel relies on a wrongly started decoder falling into step by chance. In a flat or periodic
// picture it meets the same bits again and again, so it may never do so. But repetition is just
// what lets the host cross such a part quickly: it decodes one period, and compares the rest.
//
// The kernel checks every hint, so a wrong one costs only time.
#pragma once

#include <cstdint>

#include "jpeg/cuda/arguments.h"

namespace keel::jpeg::cuda {

// Needs the scan's stream, intervals and tables in `arena`. Returns whether it has written the
// scan's hints, which it does only if some part repeats.
bool stage_hints(const ScanWork& scan, unsigned piece_bits, bool zeros_are_flat, uint8_t* arena);

}  // namespace keel::jpeg::cuda
