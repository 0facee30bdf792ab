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

// The library calls this before each row of MCUs, and before it looks for the next scan.
void steer_scans(j_common_ptr common) {
  Reader::State& state = state_of(common);
  jpeg_decompress_struct& info = state.info;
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

int Reader::start() {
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
  return info.output_components;
}

void Reader::read(std::span<uint8_t*> rows) {
  state_->guard([&] {
    for (size_t done = 0; done < rows.size();) {
      done += jpeg_read_scanlines(&state_->info, &rows[done], rows.size() - done);
    }
  });
}

int Reader::finished_scans() const { return state_->finished_scans; }

}  // namespace keel::jpeg::cpu
