#include "jpeg/cpu/reader.h"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>  // jpeglib.h needs FILE.
#include <exception>
#include <new>
#include <optional>
#include <utility>

// The library is built with this one, from the same headers, so its entropy decoder can be
// replaced.
#define JPEG_INTERNALS
#include <jpeglib.h>

#include "jpeg/huffman/scan_decoder.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"

namespace keel::jpeg::cpu {

struct Reader::State {
  State(const Job& job, OnLoss on_loss, int scans) : job(job), on_loss(on_loss), scans(scans) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { jpeg_destroy_decompress(&info); }

  // The library reports an error by a call that must not return, and exceptions cannot be trusted
  // to pass through C. The jump skips destructors, so `step` must own nothing.
  void guard(const auto& step) {
    if (setjmp(escape) != 0) throw_error();  // NOLINT(*-setjmp-longjmp)
    step();
  }

  [[noreturn]] void throw_error() {
    if (decoder_error) std::rethrow_exception(decoder_error);
    if (errors.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
    if (has_run_out) refuse_loss(cut_off_cause(job.file));
    switch (errors.msg_code) {
      case JWRN_HIT_MARKER:
        refuse_loss(kEndsEarly);
      case JWRN_MUST_RESYNC:
        refuse_loss(info.unread_marker == JPEG_EOI ? kEndsEarly : kBadRestart);
      case JWRN_HUFF_BAD_CODE:
      case JWRN_ARITH_BAD_CODE:
        refuse_loss(kBadCode);
      default:
        std::array<char, JMSG_LENGTH_MAX> message{};
        errors.format_message(reinterpret_cast<j_common_ptr>(&info), message.data());
        refuse("libjpeg-turbo cannot decode it: {}", message.data());
    }
  }

  const Job& job;
  OnLoss on_loss;
  int scans;
  int finished_scans = 0;
  bool has_run_out = false;
  int64_t zeros_supplied = 0;
  std::optional<ScanDecoder> decoder;  // Of the current scan.
  std::exception_ptr decoder_error;
  std::optional<Box> needed;     // The pixels that must be transformed, if not all.
  unsigned used_components = 0;  // A bit for each.

  jpeg_decompress_struct info{};
  jpeg_error_mgr errors{};
  jpeg_source_mgr source{};
  jpeg_progress_mgr progress{};
  std::jmp_buf escape{};
};

namespace {

Reader::State& state_of(const auto* info) {
  return *static_cast<Reader::State*>(info->client_data);
}

[[noreturn]] void escape(const auto* info) {
  std::longjmp(state_of(info).escape, 1);  // NOLINT(*-setjmp-longjmp)
}

// The library only warns as it makes pixels up. Its other warnings are of stray bytes and the like.
void stop_at_loss(j_common_ptr info, int /*level*/) {
  const int code = info->err->msg_code;
  const bool is_loss = code == JWRN_HIT_MARKER || code == JWRN_MUST_RESYNC ||
                       code == JWRN_HUFF_BAD_CODE || code == JWRN_ARITH_BAD_CODE;
  if (is_loss && state_of(info).on_loss == OnLoss::kThrow) escape(info);
}

// A Huffman decoder reads ahead, and warns only if it needs what it did not get.
boolean make_up_end_marker(j_decompress_ptr info) {
  static constexpr std::array<JOCTET, 2> kEnd{0xFF, JPEG_EOI};
  state_of(info).has_run_out = true;
  info->src->next_input_byte = kEnd.data();
  info->src->bytes_in_buffer = kEnd.size();
  return TRUE;
}

// An arithmetic encoder leaves out its last zeros, so at a marker the decoder would go on with
// zeros for ever. Here they are counted. A flat end of a picture needs a few while the statistics
// adapt, and then a bit for thousands of blocks. A refinement scan may need any number.
boolean supply_zero(j_decompress_ptr info) {
  static constexpr JOCTET kZero = 0;
  const int64_t most_zeros = 32 + int64_t{info->image_width} * info->image_height / 65536;
  const bool is_refinement = info->progressive_mode != FALSE && info->Ah != 0;
  if (++state_of(info).zeros_supplied > most_zeros && !is_refinement) {
    info->err->msg_code = JWRN_HIT_MARKER;
    escape(info);
  }
  info->src->next_input_byte = &kZero;
  info->src->bytes_in_buffer = 1;
  return TRUE;
}

void skip_data(j_decompress_ptr info, long bytes) {
  const size_t skipped = std::min<size_t>(std::max(bytes, 0L), info->src->bytes_in_buffer);
  info->src->next_input_byte += skipped;
  info->src->bytes_in_buffer -= skipped;
}

// The library's source stays at the start of the scan, and it passes over the data as stray bytes.
boolean decode_mcu(j_decompress_ptr info, JBLOCKROW* blocks) {
  Reader::State& state = state_of(info);
  try {
    if (!state.decoder) {
      const Header& header = state.job.header;
      state.decoder.emplace(state.job.file, header, header.scans.at(state.finished_scans));
    }
    state.decoder->decode_mcu({blocks, static_cast<size_t>(info->blocks_in_MCU)});
    return TRUE;
  } catch (...) {
    state.decoder_error = std::current_exception();
  }
  escape(info);
}

// The library leaves a component that it does not need untransformed. Its own way of skipping rows
// would take them past the checks for damage.
void choose_transforms(Reader::State& state, const Box& needed) {
  jpeg_decompress_struct& info = state.info;
  const int64_t height = int64_t{DCTSIZE} * info.max_v_samp_factor;
  const int64_t top = info.output_iMCU_row * height;
  const bool is_needed = top < needed.top + needed.height && top + height > needed.top;
  for (int i = 0; i < info.num_components; ++i) {
    info.comp_info[i].component_needed = is_needed && (state.used_components >> i & 1) != 0;
  }
}

// The window, and the pixels around it that upsampling blends into it. The library treats the ends
// of shortened rows as the image's edges, and upsamples very short rows in another way.
Box with_margin(const Box& window, const Header& header) {
  constexpr int64_t kRows = 4;
  constexpr int64_t kColumns = 16;
  const int64_t left = std::max<int64_t>(window.left - kColumns, 0);
  const int64_t right = std::min<int64_t>(window.left + window.width + kColumns, header.width);
  return {window.top - kRows, left, window.height + 2 * kRows, right - left};
}

// The library calls this before each row of MCUs, and before it looks for the next scan.
void steer_scans(j_common_ptr common) {
  Reader::State& state = state_of(common);
  jpeg_decompress_struct& info = state.info;
  if (state.needed) choose_transforms(state, *state.needed);
  if (info.input_iMCU_row == info.total_iMCU_rows) {
    state.decoder.reset();
    state.finished_scans = info.input_scan_number;
    if (state.finished_scans >= state.scans) info.unread_marker = JPEG_EOI;
  } else if (state.on_loss == OnLoss::kThrow && state.job.header.irregularity.empty()) {
    info.entropy->decode_mcu = decode_mcu;
  }
}

J_COLOR_SPACE output_space(const Header& header, int channels, J_COLOR_SPACE unchanged) {
  const bool drops_color =
      header.components.size() == 3 && channels == 1 && header.process != Process::kLossless;
  return drops_color ? JCS_GRAYSCALE : unchanged;
}

}  // namespace

Reader::Reader(const Job& job, OnLoss on_loss, int scans)
    : state_(std::make_unique<State>(job, on_loss, scans)) {
  State& state = *state_;
  state.info.client_data = &state;
  state.info.err = jpeg_std_error(&state.errors);
  state.errors.error_exit = [](j_common_ptr info) { escape(info); };
  state.errors.emit_message = stop_at_loss;
  state.guard([&] { jpeg_create_decompress(&state.info); });

  state.source = {.next_input_byte = job.file.data(),
                  .bytes_in_buffer = without_zero_fill(job.file).size(),
                  .init_source = [](j_decompress_ptr) {},
                  .fill_input_buffer = make_up_end_marker,
                  .skip_input_data = skip_data,
                  .resync_to_restart = jpeg_resync_to_restart,
                  .term_source = [](j_decompress_ptr) {}};
  if (job.header.arithmetic_end != 0 && on_loss == OnLoss::kThrow) {
    state.source.bytes_in_buffer = job.header.arithmetic_end;
    state.source.fill_input_buffer = supply_zero;
  }
  state.info.src = &state.source;
  state.progress.progress_monitor = steer_scans;
  state.info.progress = &state.progress;
}

Reader::~Reader() = default;

RowLayout Reader::start() {
  jpeg_decompress_struct& info = state_->info;
  const Header& header = state_->job.header;
  state_->guard([&] { jpeg_read_header(&info, TRUE); });
  // The image was allocated by the header, and the caller's memory may have been written to since.
  if (std::cmp_not_equal(info.image_width, header.width) ||
      std::cmp_not_equal(info.image_height, header.height) ||
      info.num_components != std::ssize(header.components)) {
    refuse("it changed while it was being read");
  }
  info.out_color_space = output_space(header, state_->job.shape.channels, info.out_color_space);
  state_->guard([&] { jpeg_start_decompress(&info); });

  JDIMENSION first_column = 0;
  // The blocks of an unfinished image are smoothed with their neighbours, so it is decoded whole.
  const bool is_finished = state_->on_loss == OnLoss::kThrow && header.loss.empty();
  if (state_->job.window && is_finished && header.process != Process::kLossless) {
    const Box& needed = state_->needed.emplace(with_margin(*state_->job.window, header));
    for (int i = 0; i < info.num_components; ++i) {
      if (info.comp_info[i].component_needed != FALSE) state_->used_components |= 1U << i;
    }
    first_column = static_cast<JDIMENSION>(needed.left);
    auto columns = static_cast<JDIMENSION>(needed.width);
    state_->guard([&] { jpeg_crop_scanline(&info, &first_column, &columns); });
  }
  return {.samples = info.output_components,
          .pixels = info.output_width,
          .margin = state_->job.window_or_all().left - first_column};
}

void Reader::skip_to(int64_t row, std::span<uint8_t*> scratch) {
  jpeg_decompress_struct& info = state_->info;
  const auto convert =
      std::exchange(info.cconvert->color_convert,
                    [](j_decompress_ptr, JSAMPIMAGE, JDIMENSION, JSAMPARRAY, int) {});
  while (info.output_scanline < row) {
    read(scratch.first(std::min<size_t>(scratch.size(), row - info.output_scanline)));
  }
  info.cconvert->color_convert = convert;
}

void Reader::read(std::span<uint8_t*> rows) {
  state_->guard([&] {
    for (size_t done = 0; done < rows.size();) {
      done += jpeg_read_scanlines(&state_->info, &rows[done], rows.size() - done);
    }
  });
}

void Reader::finish(std::span<uint8_t*> scratch) {
  // A file of several scans was read to its end at the start.
  if (state_->info.inputctl->has_multiple_scans != FALSE) return;
  if (state_->decoder) return std::move(*state_->decoder).check();
  skip_to(state_->job.header.height, scratch);
}

int Reader::finished_scans() const { return state_->finished_scans; }

}  // namespace keel::jpeg::cpu
