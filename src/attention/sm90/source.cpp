#include "attention/sm90/source.h"

#include <fmt/format.h>

#include <array>
#include <string_view>

#include "attention/sm90/render.h"
#include "jit/spelling.h"

namespace keel::attention::sm90 {
namespace {

using jit::entry_point;

jit::Source unit(const char* name, std::string_view header, std::string_view definitions,
                 std::string_view folder = "kernels") {
  return {.name = name,
          .text = fmt::format("#include \"attention/sm90/{}/{}.cuh\"\n\n"
                              "namespace keel::attention::sm90 {{\n\n{}\n}}\n",
                              folder, header, definitions),
          .architecture = "sm_90a"};
}

std::string element_and_size(DType dtype, int head_dim) {
  return fmt::format("{}, {}", jit::device_type(dtype), head_dim);
}

std::string float32_entry_points(const Variant& variant) {
  const auto sweep = [&](const char* name, const char* arguments, const char* function) {
    return entry_point(
        name, fmt::format("float32::{}_tiling({}).threads(), 1", function, variant.head_dim),
        arguments,
        fmt::format("float32::{}<{}, {}, Rendered>(arguments)", function, variant.head_dim,
                    variant.drops));
  };
  const char* name = kernel_name(variant.pass);
  if (variant.pass == Pass::kForward) return sweep(name, "float32::ForwardArguments", "forward");
  const char* arguments = "float32::BackwardArguments";
  return entry_point("keel_attention_prepare", "kSupportThreads", arguments,
                     "float32::prepare(arguments)") +
         sweep("keel_attention_query_gradient", arguments, "query_gradient") +
         sweep(name, arguments, "key_gradient");
}

}  // namespace

Layout layout_for(const Program& program, const Variant& variant) {
  const bool has_windows = variant.pass == Pass::kForward || variant.pass == Pass::kBackward;
  return has_windows ? lay_out_for_tiles(program, variant.head_dim) : lay_out_essentials(program);
}

const char* kernel_name(Pass pass) {
  constexpr std::array kNames{"keel_attention_forward", "keel_attention_backward",
                              "keel_attention_classify", "keel_attention_decode"};
  return kNames.at(static_cast<size_t>(pass));
}

jit::Source program_source(const Program& program, const Layout& layout, const Variant& variant) {
  const char* name = kernel_name(variant.pass);
  std::string text = render(program, layout, variant.blocks, variant.keeps_score);
  if (layout.has_tables()) {
    text += entry_point("keel_attention_tables", "kSupportThreads", "ProgramArguments",
                        "fill_tables(arguments, Rendered::ValueTables{}, Rendered::BoundTables{})");
  }
  if (variant.pass == Pass::kClassify) {
    text += entry_point(name, "kSupportThreads", "ProgramArguments",
                        "classify_blocks<Rendered>(arguments)");
    return unit(name, "classify", text);
  }
  if (variant.pass == Pass::kDecode) {
    text += entry_point(name, "kDecodeThreads, 1", "DecodeArguments",
                        fmt::format("Decoder<{}, Rendered>(arguments).run()",
                                    element_and_size(variant.dtype, variant.head_dim)));
    return unit(name, "decode", text);
  }
  const bool forward = variant.pass == Pass::kForward;
  if (!forward && !layout.sum_tables.empty()) {
    text += entry_point("keel_attention_scatter", "kSupportThreads", "ProgramArguments",
                        "scatter_capture_gradients(arguments, Rendered::TrainedLoads{})");
  }
  if (variant.dtype == DType::kFloat32) {
    return unit(name, forward ? "forward" : "backward", text + float32_entry_points(variant),
                "float32/kernels");
  }
  const bool wide = variant.head_dim == kWideHeadDim;
  const char* kernel = forward ? "Forward" : wide ? "WideBackward" : "Backward";
  const std::string types = element_and_size(variant.dtype, variant.head_dim) + ", Rendered";
  text +=
      entry_point(name, "kAttentionThreads, 1", forward ? "ForwardArguments" : "BackwardArguments",
                  fmt::format("run_roles<{}<{}, Features{{{}, {}, {}}}>>(arguments)", kernel, types,
                              variant.drops, variant.finds_max_scores, variant.takes_turns));
  if (forward) return unit(name, "forward", text);
  text += entry_point("keel_attention_prepare", "kSupportThreads", "PrepareArguments",
                      fmt::format("prepare_backward<{}>(arguments)", types));
  return unit(name, wide ? "wide_backward" : "backward", text);
}

jit::Source support_source(DType dtype, int head_dim) {
  const std::string types = element_and_size(dtype, head_dim);
  return unit("keel_attention_support", "support",
              entry_point("keel_attention_finish", "kSupportThreads", "FinishArguments",
                          fmt::format("finish_backward<{}>(arguments)", types)) +
                  entry_point("keel_attention_copy", "kSupportThreads", "CopyArguments",
                              "copy_strided(arguments)"));
}

}  // namespace keel::attention::sm90
