#include "attention/cuda/source.h"

#include <array>

#include "attention/cuda/render.h"
#include "jit/spelling.h"

namespace keel::attention::cuda {

using jit::entry_point;

Layout layout_for(const Program& program, const Variant& variant) {
  const bool has_windows = variant.pass == Pass::kForward || variant.pass == Pass::kBackward;
  if (!has_windows) return lay_out_essentials(program);
  Layout layout = lay_out_for_tiles(program, variant.head_dim);
  for (Table& table : layout.value_tables) table.period = variant.period;
  layout.sums_exactly = variant.sums_exactly;
  return layout;
}

const char* kernel_name(Pass pass) {
  constexpr std::array kNames{"keel_attention_forward", "keel_attention_backward",
                              "keel_attention_classify", "keel_attention_decode",
                              "keel_attention_plain_decode"};
  return kNames.at(static_cast<size_t>(pass));
}

std::string element_and_size(const Variant& variant) {
  return fmt::format("{}, {}", jit::device_type(variant.dtype), variant.head_dim);
}

std::string features_of(const Variant& variant) {
  return fmt::format("Features{{{}, {}, {}}}", variant.drops, variant.finds_max_scores,
                     variant.takes_turns);
}

std::string program_text(const Program& program, const Variant& variant) {
  const Layout layout = layout_for(program, variant);
  std::string text = render(program, layout, variant);
  if (layout.has_tables()) {
    text += entry_point(kTablesKernel, "kSupportThreads", "ProgramArguments",
                        "fill_tables(arguments, Rendered::ValueTables{}, Rendered::BoundTables{})");
  }
  if (variant.pass == Pass::kBackward && !layout.sum_tables.empty()) {
    text += entry_point(kScatterKernel, "kSupportThreads", "ProgramArguments",
                        "scatter_capture_gradients(arguments, Rendered::TrainedLoads{})");
  }
  return text;
}

jit::Source classify_source(const Program& program, const Variant& variant,
                            const runtime::DeviceInfo& device) {
  const char* name = kernel_name(variant.pass);
  const std::string kernel = entry_point(name, "kSupportThreads", "ProgramArguments",
                                         "classify_blocks<Rendered>(arguments)");
  return jit::unit(name, "attention/cuda", "classify", program_text(program, variant) + kernel,
                   device);
}

jit::Source round_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_round", "attention/cuda", "round_sums",
                            "kSupportThreads", "RoundArguments", "round_sums", device);
}

jit::Source copy_source(DType dtype, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_copy", "attention/cuda", "strided", "kSupportThreads",
                            "CopyArguments",
                            fmt::format("copy_strided<{}>", jit::device_type(dtype)), device);
}

}  // namespace keel::attention::cuda
