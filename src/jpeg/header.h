// What a JPEG file's markers say, read with every access checked.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "keel/jpeg.h"

namespace keel::jpeg {

// The message is the cause alone, as in "it is a PNG file". Callers add which file it was.
class BadFile : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The standard's limits.
inline constexpr int kMostScanComponents = 4;
inline constexpr int kMostBlocksInMcu = 10;

enum class Process : uint8_t { kBaseline, kExtended, kProgressive, kLossless, kHierarchical };

// As libjpeg-turbo infers it from the JFIF and Adobe markers and the components' identifiers.
enum class ColorSpace : uint8_t { kGray, kYCbCr, kRgb, kCmyk, kYcck, kUnknown };

struct HuffmanTable {
  std::array<uint8_t, 16> counts{};    // Of the codes of 1 to 16 bits.
  std::array<uint8_t, 256> symbols{};  // In the order of their codes, then zeros.

  bool operator==(const HuffmanTable&) const = default;
};

struct Component {
  int id = 0;
  int horizontal = 1;  // Sampling factors, from 1 to 4.
  int vertical = 1;
  // In zigzag order, as it stood at its first scan. Set where the header keeps scans.
  std::array<uint16_t, 64> quantization{};
};

struct ScanComponent {
  int index = 0;  // Into `Header::components`.
  HuffmanTable dc;
  HuffmanTable ac;
};

struct Scan {
  std::vector<ScanComponent> components;
  int restart_interval = 0;  // In MCUs. Zero is none.
  size_t data_offset = 0;    // Of the first entropy-coded byte in the file.
};

// It holds some bits of a band of each block's zigzag. Only the tables that it uses are set.
struct ProgressiveScan : Scan {
  int first_rank = 0;
  int last_rank = 0;
  int low_bit = 0;
  bool is_refinement = false;  // It holds only that bit. Otherwise it holds all from there up.
};

struct Header {
  int width = 0;
  int height = 0;
  int precision = 8;
  Process process = Process::kBaseline;
  bool arithmetic = false;
  ColorSpace color_space = ColorSpace::kUnknown;
  std::vector<Component> components;
  int orientation = 1;  // EXIF's 1 to 8. Missing or broken EXIF reads as 1.
  int scan_count = 0;   // Up to the one that completes the image. Nothing after it is read.
  bool has_huffman_tables = true;  // Motion JPEG leaves them out, and means the standard's.

  // Why the scans do not complete the image. Empty if they do.
  std::string loss;

  // Where the last scan's data ends, in an arithmetic-coded file with no loss. Otherwise zero.
  size_t arithmetic_end = 0;

  // Empty for a regular file: sequential and Huffman-coded, with each component in exactly one
  // scan, at most 10 blocks in an MCU, well-formed tables, and no marker that libjpeg-turbo would
  // refuse. Otherwise it says what stands out, and only libjpeg-turbo may judge the file.
  std::string irregularity;

  // Those of a regular file. The last one's data has not been read.
  std::vector<Scan> scans;

  // Those of a file whose only irregularity is that it is progressive, if they bring each bit of
  // each coefficient once and in the standard's order.
  std::vector<ProgressiveScan> progression;
};

// Throws BadFile for a file of which no back end could decode anything, and for a file beyond the
// limits.
Header parse_header(File file, const Limits& limits);

}  // namespace keel::jpeg
