#include "jpeg/header/agreement.h"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>  // jpeglib.h needs FILE.
#include <limits>
#include <tuple>

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "jpeg/header.h"

extern "C" const int jpeg_natural_order[];

namespace keel::jpeg {
namespace {

HuffmanTable table_of(const JHUFF_TBL* theirs) {
  HuffmanTable table;
  if (theirs == nullptr) return table;
  std::copy_n(theirs->bits + 1, table.counts.size(), table.counts.begin());
  std::ranges::copy(theirs->huffval, table.symbols.begin());
  return table;
}

// Takes in a file's first scans without making pixels, and writes down what it saw as the parser
// would.
class Library {
 public:
  explicit Library(File file, int scans = std::numeric_limits<int>::max())
      : file_(file), scans_(scans) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = stop;
    errors_.emit_message = [](j_common_ptr info, int) {
      if (info->err->msg_code == JWRN_JPEG_EOF) stop(info);
    };
    jpeg_create_decompress(&info_);
    if (setjmp(escape_) == 0) read();  // NOLINT(*-setjmp-longjmp)
    jpeg_destroy_decompress(&info_);
  }

  Header header;
  bool reached_end = false;

 private:
  [[noreturn]] static void stop(j_common_ptr info) {
    std::longjmp(static_cast<Library*>(info->client_data)->escape_, 1);  // NOLINT(*-setjmp-longjmp)
  }

  void read() {
    jpeg_mem_src(&info_, file_.data(), file_.size());
    jpeg_read_header(&info_, TRUE);
    note_frame();
    if (header.precision > 8 || int64_t{header.width} * header.height > kSmallLimits.pixels) return;
    info_.buffered_image = TRUE;
    jpeg_start_decompress(&info_);
    for (int event = JPEG_REACHED_SOS; event != JPEG_REACHED_EOI;
         event = jpeg_consume_input(&info_)) {
      if (event == JPEG_REACHED_SOS) note_scan();
      if (std::ssize(header.scans) == scans_) break;
    }
    reached_end = true;
  }

  void note_frame() {
    constexpr std::array kSpaces{ColorSpace::kUnknown, ColorSpace::kGray, ColorSpace::kRgb,
                                 ColorSpace::kYCbCr,   ColorSpace::kCmyk, ColorSpace::kYcck};
    header.width = static_cast<int>(info_.image_width);
    header.height = static_cast<int>(info_.image_height);
    header.precision = info_.data_precision;
    header.arithmetic = info_.arith_code != 0;
    header.color_space = kSpaces.at(info_.jpeg_color_space);
    for (const auto& theirs : std::span(info_.comp_info, info_.num_components)) {
      header.components.push_back(
          {theirs.component_id, theirs.h_samp_factor, theirs.v_samp_factor});
    }
  }

  void note_scan() {
    Scan& scan = header.scans.emplace_back();
    scan.restart_interval = static_cast<int>(info_.restart_interval);
    scan.data_offset = info_.src->next_input_byte - file_.data();
    for (const auto* theirs : std::span(info_.cur_comp_info, info_.comps_in_scan)) {
      scan.components.push_back(
          {theirs->component_index,
           table_of(info_.dc_huff_tbl_ptrs[theirs->dc_tbl_no % NUM_HUFF_TBLS]),
           table_of(info_.ac_huff_tbl_ptrs[theirs->ac_tbl_no % NUM_HUFF_TBLS])});
      for (int k = 0; k < DCTSIZE2 && theirs->quant_table != nullptr; ++k) {
        header.components[theirs->component_index].quantization[k] =
            theirs->quant_table->quantval[jpeg_natural_order[k]];
      }
    }
  }

  File file_;
  int scans_;
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf escape_{};
};

bool frames_agree(const Header& ours, const Header& theirs) {
  const auto frame = [](const Header& header) {
    return std::tie(header.width, header.height, header.precision, header.arithmetic,
                    header.color_space);
  };
  const auto layout = [](const Component& component) {
    return std::tie(component.id, component.horizontal, component.vertical);
  };
  return frame(ours) == frame(theirs) &&
         std::ranges::equal(ours.components, theirs.components, {}, layout, layout);
}

bool scans_agree(const Scan& ours, const Scan& theirs) {
  const auto tables = [](const ScanComponent& part) {
    return std::tie(part.index, part.dc, part.ac);
  };
  return ours.restart_interval == theirs.restart_interval &&
         ours.data_offset == theirs.data_offset &&
         std::ranges::equal(ours.components, theirs.components, {}, tables, tables);
}

std::optional<std::string> compare(const Header& ours, const Library& library) {
  const Header& theirs = library.header;
  if (theirs.width != 0 && !frames_agree(ours, theirs)) return "the frames differ";
  if (!ours.loss.empty()) return std::nullopt;
  if (library.reached_end && ours.scan_count != std::ssize(theirs.scans)) {
    return "the numbers of scans differ";
  }
  if (!ours.irregularity.empty()) return std::nullopt;
  if (ours.scans.size() > 1 && !library.reached_end) return "the library refuses a regular file";
  if (!std::ranges::equal(ours.scans, theirs.scans, scans_agree)) return "the scans differ";
  if (!std::ranges::equal(ours.components, theirs.components, {}, &Component::quantization,
                          &Component::quantization)) {
    return "the quantisation tables differ";
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> disagreement_with_libjpeg(File file) {
  try {
    const Header ours = parse_header(file, kSmallLimits);
    return compare(ours, Library(file, ours.scan_count));
  } catch (const BadFile& error) {
    const std::string cause = error.what();
    if (cause.find("limit") != std::string::npos || !Library(file).reached_end) return std::nullopt;
    return "only the parser refuses the file: " + cause;
  }
}

}  // namespace keel::jpeg
