// A file's Huffman tables, in the form that the decoders index.
#pragma once

#include "jpeg/header.h"
#include "jpeg/huffman/symbol.h"

namespace keel::jpeg {

// The tables must be those of a regular file.
void build_lookups(const ScanComponent& component, LookupPair& lookups);

}  // namespace keel::jpeg
