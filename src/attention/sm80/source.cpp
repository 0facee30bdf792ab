#include "attention/sm80/source.h"

#include <fmt/format.h>

#include "jit/spelling.h"

namespace keel::attention::sm80 {
namespace {

using jit::entry_point;

std::string float32_entry_points(const Variant& variant) {
  const auto sweep = [&](const char* name, const char* arguments, const char* function) {
    return entry_point(
        name, fmt::format("{}_tiling({}).threads(), 1", function, variant.head_dim), arguments,
        fmt::format("{}<{}, {}, Rendered>(arguments)", function, variant.head_dim, variant.drops));
  };
  const char* name = kernel_name(variant.pass);
  if (variant.pass == Pass::kForward) return sweep(name, "ForwardArguments", "forward");
  const char* arguments = "BackwardArguments";
  return entry_point("keel_attention_prepare", "kSupportThreads", arguments, "prepare(arguments)") +
         sweep("keel_attention_query_gradient", arguments, "query_gradient") +
         sweep(name, arguments, "key_gradient");
}

}  // namespace

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  return jit::unit(kernel_name(variant.pass), "attention/sm80",
                   variant.pass == Pass::kForward ? "forward" : "backward",
                   program_text(program, variant) + float32_entry_points(variant), device);
}

}  // namespace keel::attention::sm80
