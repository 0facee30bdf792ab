#include "jpeg/cpu/reader.h"

#include <array>
#include <csetjmp>
#include <cstdio>  // jpeglib.h needs FILE.
#include <new>
#include <utility>

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "jpeg/markers.h"

namespace keel::jpeg::cpu {

struct Reader::State {
  State(File file, const Limits& limits) : file(file), limits(limits) {}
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
    if (errors.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
    if (errors.msg_code == JERR_INPUT_EOF) throw BadFile(cut_off_cause(file));
    if (info.input_scan_number > limits.scans) throw BadFile(too_many_scans_cause(limits));
    std::array<char, JMSG_LENGTH_MAX> message{};
    errors.format_message(reinterpret_cast<j_common_ptr>(&info), message.data());
    refuse("libjpeg-turbo cannot decode it: {}", message.data());
  }

  File file;
  Limits limits;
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

// The library's own sources make up an end for a file that is cut off, and grey pixels with it.
[[noreturn]] boolean run_out_of_data(j_decompress_ptr info) {
  info->err->msg_code = JERR_INPUT_EOF;
  escape(info);
}

void skip_data(j_decompress_ptr info, long bytes) {
  if (bytes <= 0) return;
  if (static_cast<size_t>(bytes) > info->src->bytes_in_buffer) run_out_of_data(info);
  info->src->next_input_byte += bytes;
  info->src->bytes_in_buffer -= bytes;
}

void limit_scans(j_common_ptr info) {
  const Reader::State& state = state_of(info);
  if (state.info.input_scan_number > state.limits.scans) escape(info);
}

J_COLOR_SPACE output_space(const Header& header, int channels, J_COLOR_SPACE unchanged) {
  const bool drops_color =
      header.components.size() == 3 && channels == 1 && header.process != Process::kLossless;
  return drops_color ? JCS_GRAYSCALE : unchanged;
}

}  // namespace

Reader::Reader(File file, const Limits& limits) : state_(std::make_unique<State>(file, limits)) {
  State& state = *state_;
  state.info.client_data = &state;
  state.info.err = jpeg_std_error(&state.errors);
  state.errors.error_exit = [](j_common_ptr info) { escape(info); };
  state.errors.emit_message = [](j_common_ptr, int) {};
  state.guard([&] { jpeg_create_decompress(&state.info); });

  state.source = {.next_input_byte = file.data(),
                  .bytes_in_buffer = file.size(),
                  .init_source = [](j_decompress_ptr) {},
                  .fill_input_buffer = run_out_of_data,
                  .skip_input_data = skip_data,
                  .resync_to_restart = jpeg_resync_to_restart,
                  .term_source = [](j_decompress_ptr) {}};
  state.info.src = &state.source;
  state.progress.progress_monitor = limit_scans;
  state.info.progress = &state.progress;
}

Reader::~Reader() = default;

int Reader::start(const Header& header, int channels) {
  jpeg_decompress_struct& info = state_->info;
  state_->guard([&] { jpeg_read_header(&info, TRUE); });
  // The image was allocated by the header, and the caller's memory may have been written to since.
  if (std::cmp_not_equal(info.image_width, header.width) ||
      std::cmp_not_equal(info.image_height, header.height) ||
      info.num_components != std::ssize(header.components)) {
    refuse("it changed while it was being read");
  }
  info.out_color_space = output_space(header, channels, info.out_color_space);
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

void Reader::finish() {
  state_->guard([&] { jpeg_finish_decompress(&state_->info); });
}

}  // namespace keel::jpeg::cpu
