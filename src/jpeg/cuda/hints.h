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
#include "jpeg/cuda/samples.h"

namespace keel::jpeg::cuda {

// Needs the scan's stream, intervals and tables in `arena`. Sets its `may_be_flat` and `has_hints`.
void stage_hints(ScanWork& scan, const Samples& samples, unsigned piece_bits, uint8_t* arena);

}  // namespace keel::jpeg::cuda
