#include "attention/sm90/source.h"

#include <fmt/format.h>

#include "jit/spelling.h"

namespace keel::attention::sm90 {
namespace {

using jit::entry_point;

constexpr std::string_view kFolder = "attention/sm90";

std::string element_and_size(const Variant& variant) {
  return fmt::format("{}, {}", jit::device_type(variant.dtype), variant.head_dim);
}

}  // namespace

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  const char* name = kernel_name(variant.pass);
  const bool forward = variant.pass == Pass::kForward;
  const bool wide = variant.head_dim == kWideHeadDim;
  const char* kernel = forward ? "Forward" : wide ? "WideBackward" : "Backward";
  const std::string types = element_and_size(variant) + ", Rendered";
  std::string text = program_text(program, variant);
  text +=
      entry_point(name, "kAttentionThreads, 1", forward ? "ForwardArguments" : "BackwardArguments",
                  fmt::format("run_roles<{}<{}, Features{{{}, {}, {}}}>>(arguments)", kernel, types,
                              variant.drops, variant.finds_max_scores, variant.takes_turns));
  if (forward) return jit::unit(name, kFolder, "forward", text, device);
  text += entry_point("keel_attention_prepare", "kSupportThreads", "PrepareArguments",
                      fmt::format("prepare_backward<{}>(arguments)", types));
  return jit::unit(name, kFolder, wide ? "wide_backward" : "backward", text, device);
}

jit::Source finish_source(const Variant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_finish", kFolder, "support", "kSupportThreads",
                            "FinishArguments",
                            fmt::format("finish_backward<{}>", element_and_size(variant)), device);
}

}  // namespace keel::attention::sm90
