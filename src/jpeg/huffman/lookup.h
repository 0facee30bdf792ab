// A file's Huffman tables, in the form that the decoders index.
#pragma once

#include <cstdint>

#include "jpeg/header.h"
#include "jpeg/huffman/symbol.h"

namespace keel::jpeg {

// In a band of a progressive file, the end of a block is followed by bits that count more blocks.
enum class Coding : uint8_t { kDc, kAc, kBand };

// The tables must be those that the header has kept.
void build_lookup(const HuffmanTable& table, Coding coding, Lookup& lookup);
void build_lookups(const ScanComponent& component, LookupPair& lookups);

}  // namespace keel::jpeg
