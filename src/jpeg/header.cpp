// A file that is refused here is one that libjpeg-turbo refuses too, unless a limit is the cause.
#include "jpeg/header.h"

#include <algorithm>
#include <bitset>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "jpeg/exif.h"
#include "jpeg/markers.h"
#include "jpeg/signature.h"
#include "jpeg/tables.h"

namespace keel::jpeg {
namespace {

using namespace std::string_view_literals;

// libjpeg-turbo's limits.
constexpr int kLongestSide = 65500;
constexpr int kMostComponents = 10;
constexpr int kLargestSamplingFactor = 4;

constexpr size_t kJfifBytes = 14;
constexpr size_t kAdobeBytes = 12;  // The last of them is the colour transform.

// A scan header's entry for one component.
struct Selector {
  int index;
  int dc_slot;
  int ac_slot;
};

// Which bits of which coefficients the scans so far hold, for one component.
class Coverage {
 public:
  void add_all() { bits_.fill(kAllBits); }

  // A band's first scan holds all its bits from `low` up, and a later one only that bit.
  void add_band(int first, int last, bool is_refinement, int low) {
    for (int rank = first; rank <= last && rank < std::ssize(bits_); ++rank) {
      bits_[rank] |= (is_refinement ? 1 : kAllBits) << low;
    }
  }

  // Whether the standard allows that scan next. `high` is zero, or the lowest bit so far.
  bool is_due(int first, int last, int high, int low) const {
    constexpr int kHighestLowBit = 13;
    if (first > last || last >= std::ssize(bits_) || low > kHighestLowBit) return false;
    if ((high != 0 && high != low + 1) || (first == 0 ? last != 0 : bits_[0] == 0)) return false;
    const auto so_far = static_cast<uint16_t>(high == 0 ? 0 : kAllBits << high);
    return std::ranges::all_of(std::span(bits_).subspan(first, last + 1 - first),
                               [&](uint16_t bits) { return bits == so_far; });
  }

  bool is_complete() const { return std::ranges::min(bits_) == kAllBits; }

 private:
  static constexpr uint16_t kAllBits = 0xFFFF;

  std::array<uint16_t, 64> bits_{};
};

bool is_frame(int code) {
  return code >= marker::kFirstFrame && code <= marker::kLastFrame && code != marker::kExtension &&
         code != marker::kHuffmanTables && code != marker::kArithmeticConditioning;
}

bool is_metadata(int code) {
  return (code >= marker::kJfif && code <= marker::kLastApplication) || code == marker::kComment ||
         code == marker::kNumberOfLines;
}

Process process_of(int frame_code) {
  if ((frame_code & 4) != 0) return Process::kHierarchical;
  constexpr Process kByLowBits[] = {Process::kBaseline, Process::kExtended, Process::kProgressive,
                                    Process::kLossless};
  return kByLowBits[frame_code & 3];
}

[[noreturn]] void refuse_hierarchy() {
  refuse("it is a hierarchical JPEG file, which is not supported");
}

class Parser {
 public:
  Parser(File file, const Limits& limits) : reader_(file), limits_(limits) {}

  Header parse() && {
    if (!read_to_next_scan()) refuse("it holds no image data");
    while (header_.loss.empty() && !is_complete()) {
      read_later_scan();
      if (header_.scan_count > limits_.scans) {
        refuse("it has more scans than the limit of {} (max_scans)", limits_.scans);
      }
    }
    if (header_.arithmetic && header_.loss.empty()) find_arithmetic_end();
    if (!header_.loss.empty()) note("it has lost scans");
    if (!header_.irregularity.empty()) header_.scans.clear();
    if (!keeps_progression_) header_.progression.clear();
    header_.orientation = orientation_.value_or(1);
    return std::move(header_);
  }

 private:
  bool is_complete() const {
    return std::ranges::all_of(std::span(coverage_).first(header_.components.size()),
                               &Coverage::is_complete);
  }

  // Returns false if the image ends first.
  bool read_to_next_scan() {
    for (int code = 0; code != marker::kStartOfScan;) {
      code = reader_.next_marker();
      if (code == marker::kEndOfImage) return false;
      read_marker(code);
    }
    return true;
  }

  // Whatever goes wrong here leaves the earlier scans.
  void read_later_scan() {
    try {
      if (read_to_next_scan()) return;
      header_.loss = fmt::format("it is cut off or damaged: it ends after scan {}, and needs more",
                                 header_.scan_count);
    } catch (const BadFile& error) {
      header_.loss = error.what();
    }
  }

  // Any bytes decode in arithmetic coding, so only a marker shows that the last ones are data.
  void find_arithmetic_end() {
    try {
      reader_.next_marker();
      header_.arithmetic_end = reader_.marker_offset();
    } catch (const BadFile& error) {
      header_.loss = error.what();
    }
  }

  void read_marker(int code) {
    if (is_frame(code)) return read_frame(code, reader_.segment("frame header"));
    if (is_metadata(code)) return read_metadata(code, reader_.metadata());
    switch (code) {
      case marker::kQuantizationTables:
        return tables_.read_quantization(reader_.segment("quantisation table"));
      case marker::kHuffmanTables:
        return tables_.read_huffman(reader_.segment("Huffman table"));
      case marker::kRestartInterval:
        return read_restart_interval(reader_.segment("restart interval"));
      case marker::kStartOfScan:
        return read_scan(reader_.segment("scan header"));
      case marker::kArithmeticConditioning:
        reader_.segment("arithmetic conditioning table");
        return note("it has tables for arithmetic coding");
      case marker::kStartOfImage:
        refuse("another image starts at byte {}, before the first has ended", reader_.offset() - 2);
      case marker::kHierarchy:
        refuse_hierarchy();
      case marker::kJpegLsFrame:
        refuse("it is a JPEG-LS file, which is not supported");
      default:
        // In its search for a restart marker, libjpeg-turbo passes over the reserved ones.
        if (code < marker::kFirstFrame && header_.scan_count > 0) return note("it is damaged");
        refuse("it has the unknown marker FF {:02X} at byte {}", code, reader_.offset() - 2);
    }
  }

  void read_metadata(int code, std::span<const uint8_t> body) {
    if (header_.scan_count > 0) return;
    if (code == marker::kJfif && body.size() >= kJfifBytes && starts_with(body, "JFIF\0"sv)) {
      has_jfif_ = true;
    } else if (code == marker::kAdobe && body.size() >= kAdobeBytes && starts_with(body, "Adobe")) {
      adobe_transform_ = body[kAdobeBytes - 1];
    } else if (code == marker::kExif && !orientation_) {
      orientation_ = exif_orientation(body);
    }
  }

  void read_restart_interval(Segment segment) {
    restart_interval_ = segment.word();
    segment.expect_end();
  }

  void read_frame(int code, Segment segment) {
    if (!header_.components.empty()) refuse("it has two frame headers");
    header_.process = process_of(code);
    header_.arithmetic = code > marker::kExtension;
    header_.precision = segment.byte();
    header_.height = segment.word();
    header_.width = segment.word();
    check_coding();
    check_size();

    const int count = segment.byte();
    if (count < 1 || count > kMostComponents) refuse("it has {} components", count);
    header_.components.resize(count);
    for (int index = 0; index < count; ++index) {
      Component& component = header_.components[index];
      component.id = segment.byte();
      std::tie(component.horizontal, component.vertical) = segment.nibbles();
      quantization_slots_[index] = segment.byte();
    }
    segment.expect_end();
    check_sampling();
  }

  void check_coding() {
    if (header_.process == Process::kHierarchical) refuse_hierarchy();
    const bool lossless = header_.process == Process::kLossless;
    if (lossless && header_.arithmetic) {
      refuse("it is lossless with arithmetic coding, which is not supported");
    }
    if (header_.precision > 8 || header_.precision < (lossless ? 2 : 8)) {
      refuse("it has {}-bit samples, and only 8-bit ones are supported", header_.precision);
    }
    if (header_.process == Process::kProgressive) {
      const bool is_regular_so_far = header_.irregularity.empty();
      note("it is progressive");
      keeps_progression_ = is_regular_so_far;
    }
    if (lossless) note("it is lossless");
    if (header_.arithmetic) note("it is arithmetic-coded");
  }

  void check_size() const {
    const int width = header_.width;
    const int height = header_.height;
    if (width == 0) refuse("its width is 0");
    if (height == 0) {
      refuse("its height is given after the scan (in a DNL marker), which is not supported");
    }
    if (int64_t{width} * height > limits_.pixels) {
      refuse("it has {} x {} pixels, over the limit of {} (max_pixels)", width, height,
             limits_.pixels);
    }
    if (std::max(width, height) > kLongestSide) {
      refuse("it has {} x {} pixels, and a side may have at most {}", width, height, kLongestSide);
    }
  }

  void check_sampling() {
    int widest = 0;
    int tallest = 0;
    for (const auto& [id, horizontal, vertical, quantization] : header_.components) {
      if (std::min(horizontal, vertical) < 1 ||
          std::max(horizontal, vertical) > kLargestSamplingFactor) {
        refuse("it has the sampling factors {} x {}, and each must be 1 to {}", horizontal,
               vertical, kLargestSamplingFactor);
      }
      widest = std::max(widest, horizontal);
      tallest = std::max(tallest, vertical);
    }
    for (const Component& component : header_.components) {
      // Not refused, since the component may be one that grey output does not need.
      if (widest % component.horizontal != 0 || tallest % component.vertical != 0) {
        note("its sampling factors do not divide each other");
      }
    }
  }

  ColorSpace color_space() const {
    const auto& components = header_.components;
    if (components.size() == 1) return ColorSpace::kGray;
    if (components.size() == 4) {
      return adobe_transform_.value_or(0) == 0 ? ColorSpace::kCmyk : ColorSpace::kYcck;
    }
    if (components.size() != 3) return ColorSpace::kUnknown;
    if (has_jfif_) return ColorSpace::kYCbCr;
    if (adobe_transform_) return *adobe_transform_ == 0 ? ColorSpace::kRgb : ColorSpace::kYCbCr;
    if (header_.process == Process::kLossless) return ColorSpace::kRgb;
    const bool rgb = components[0].id == 'R' && components[1].id == 'G' && components[2].id == 'B';
    return rgb ? ColorSpace::kRgb : ColorSpace::kYCbCr;
  }

  void read_scan(Segment segment) {
    if (header_.components.empty()) refuse("it has a scan before its frame header");
    const int count = segment.byte();
    if (count < 1 || count > kMostScanComponents) refuse("it has a scan of {} components", count);
    std::array<Selector, kMostScanComponents> storage{};
    const auto selectors = std::span(storage).first(count);
    for (int position = 0; position < count; ++position) {
      const int index = find_component(segment.byte(), position);
      const auto [dc_slot, ac_slot] = segment.nibbles();
      selectors[position] = {index, dc_slot, ac_slot};
    }
    ProgressiveScan band = read_band(segment, selectors);
    segment.expect_end();
    check_components(selectors);

    if (header_.scan_count++ == 0) header_.color_space = color_space();
    if (header_.irregularity.empty()) keep_scan(selectors);
    if (keeps_progression_) keep_progressive_scan(std::move(band), selectors);
  }

  ProgressiveScan read_band(Segment& segment, std::span<const Selector> selectors) {
    const int first = segment.byte();
    const int last = segment.byte();
    const auto [high, low] = segment.nibbles();
    for (const Selector& selector : selectors) {
      Coverage& coverage = coverage_[selector.index];
      if (header_.process == Process::kProgressive) {
        keeps_progression_ &= coverage.is_due(first, last, high, low);
        keeps_progression_ &= first == 0 || selectors.size() == 1;
        coverage.add_band(first, last, high != 0, low);
      } else {
        coverage.add_all();
      }
    }
    return {{}, first, last, low, high != 0};
  }

  // As in libjpeg-turbo, the search starts at the position in the scan. That tells components
  // apart in files that give them all the same identifier.
  int find_component(int id, int position) const {
    const int end = std::min(static_cast<int>(header_.components.size()), kMostScanComponents);
    for (int index = position; index < end; ++index) {
      if (header_.components[index].id == id) return index;
    }
    refuse("a scan has component {}, which is not in its frame or is out of order", id);
  }

  void check_components(std::span<const Selector> selectors) {
    std::bitset<kMostComponents> present;
    int blocks = 0;
    for (const Selector& selector : selectors) {
      const Component& component = header_.components[selector.index];
      if (present[selector.index]) refuse("a scan has component {} twice", component.id);
      present.set(selector.index);
      blocks += component.horizontal * component.vertical;
    }
    if (selectors.size() > 1 && blocks > kMostBlocksInMcu) {
      refuse("it has {} blocks in an MCU, and the most is {}", blocks, kMostBlocksInMcu);
    }
    if (!std::ranges::is_sorted(selectors, {}, &Selector::index)) {
      note("a scan has its components out of order");
    }
    if (header_.process != Process::kProgressive && (scanned_ & present).any()) {
      note("a component is in two scans");
    }
    scanned_ |= present;
  }

  void keep_scan(std::span<const Selector> selectors) {
    Scan& scan = header_.scans.emplace_back();
    scan.restart_interval = restart_interval_;
    scan.data_offset = reader_.offset();
    scan.components.reserve(selectors.size());
    for (const auto& [index, dc_slot, ac_slot] : selectors) {
      header_.components[index].quantization = tables_.quantization(quantization_slots_[index]);
      scan.components.push_back(
          {index, tables_.huffman(Tables::kDc, dc_slot), tables_.huffman(Tables::kAc, ac_slot)});
      header_.has_huffman_tables &=
          tables_.has_huffman(Tables::kDc, dc_slot) && tables_.has_huffman(Tables::kAc, ac_slot);
    }
  }

  // A table that is amiss is for libjpeg-turbo to judge, which may still have the earlier scans.
  // It does not fall back on the standard's tables in a progressive file.
  void keep_progressive_scan(ProgressiveScan scan, std::span<const Selector> selectors) {
    scan.restart_interval = restart_interval_;
    scan.data_offset = reader_.offset();
    try {
      for (const auto& [index, dc_slot, ac_slot] : selectors) {
        ScanComponent& member = scan.components.emplace_back();
        member.index = index;
        if (scan.first_rank > 0) {
          keeps_progression_ &= tables_.has_huffman(Tables::kAc, ac_slot);
          member.ac = tables_.huffman(Tables::kAc, ac_slot);
        } else if (!scan.is_refinement) {
          keeps_progression_ &= tables_.has_huffman(Tables::kDc, dc_slot);
          member.dc = tables_.huffman(Tables::kDc, dc_slot);
          header_.components[index].quantization = tables_.quantization(quantization_slots_[index]);
        }
      }
      header_.progression.push_back(std::move(scan));
    } catch (const BadFile&) {
      keeps_progression_ = false;
    }
  }

  void note(const char* irregularity) {
    keeps_progression_ = false;
    if (header_.irregularity.empty()) header_.irregularity = irregularity;
  }

  MarkerReader reader_;
  Limits limits_;
  Header header_;
  Tables tables_;
  std::array<int, kMostComponents> quantization_slots_{};
  std::bitset<kMostComponents> scanned_;
  std::array<Coverage, kMostComponents> coverage_;
  int restart_interval_ = 0;
  bool keeps_progression_ = false;
  bool has_jfif_ = false;
  std::optional<int> adobe_transform_;
  std::optional<int> orientation_;
};

}  // namespace

Header parse_header(File file, const Limits& limits) { return Parser(file, limits).parse(); }

}  // namespace keel::jpeg
