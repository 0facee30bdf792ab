// A file's Huffman tables, in the form that the kernels index.
#pragma once

#include "jpeg/cuda/arguments.h"
#include "jpeg/header.h"

namespace keel::jpeg::cuda {

// The tables must be those of a regular file.
void build_lookups(const ScanComponent& component, LookupPair& lookups);

}  // namespace keel::jpeg::cuda
