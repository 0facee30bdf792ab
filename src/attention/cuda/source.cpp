#include "attention/cuda/source.h"

#include <array>

#include "attention/cuda/render.h"
#include "jit/spelling.h"

namespace keel::attention::cuda {

using jit::entry_point;

Layout layout_for(const Program& program, const Variant& variant) {
  const bool has_tiles = variant.pass == Pass::kForward || variant.pass == Pass::kBackward;
  Layout layout = has_tiles ? lay_out_for_tiles(program, variant.window_bytes, variant.paged)
                            : lay_out_essentials(program);
  for (Table& table : layout.value_tables) table.period = variant.period;
  for (auto* tables : {&layout.value_tables, &layout.bound_tables, &layout.sum_tables}) {
    for (Table& table : *tables) {
      table.is_packed = variant.packed && table.per_batch && table.axis != Axis::kNone;
    }
  }
  layout.sums_exactly = variant.sums_exactly;
  layout.is_searched = has_tiles || variant.pass == Pass::kAudit;
  return layout;
}

const char* kernel_name(Pass pass) {
  constexpr std::array kNames{"keel_attention_forward",      "keel_attention_backward",
                              "keel_attention_classify",     "keel_attention_decode",
                              "keel_attention_plain_decode", "keel_attention_latent_decode",
                              "keel_attention_audit"};
  return kNames.at(static_cast<size_t>(pass));
}

std::string operands_of(const Variant& variant) {
  const Operands& operands = variant.operands;
  return fmt::format("OperandTypes<{}, {}, {}, {}>", jit::device_type(operands.dtype),
                     jit::device_type(operands.cache_dtype), operands.qk_width,
                     operands.value_width);
}

std::string features_of(const Variant& variant) {
  return fmt::format("Features{{{}, {}, {}}}", variant.drops, variant.finds_max_scores,
                     variant.deterministic);
}

std::string for_each_item(const Variant& variant, std::string_view call) {
  return fmt::format("for_each_own_item<{}>(arguments.call.schedule, [&](u32 item) {{ {}; }})",
                     variant.packed, call);
}

std::string program_text(const Program& program, const Variant& variant) {
  const Layout layout = layout_for(program, variant);
  std::string text = render(program, layout, variant);
  if (layout.has_tables()) {
    text += entry_point(kTablesKernel, "kSupportThreads", "ProgramArguments",
                        "fill_tables(arguments, Rendered::ValueTables{}, Rendered::BoundTables{})");
  }
  if (layout.is_searched && (!layout.bound_tables.empty() || variant.blocks != Blocks::kNone)) {
    text += entry_point(kCoarsenKernel, "kSupportThreads", "ProgramArguments",
                        "coarsen<Rendered>(arguments, Rendered::BoundTables{})");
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
