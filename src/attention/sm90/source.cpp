#include "attention/sm90/source.h"

#include <fmt/format.h>

#include <array>
#include <string>

#include "attention/sm90/tiling.h"
#include "jit/spelling.h"

namespace keel::attention::sm90 {
namespace {

using jit::entry_point;

constexpr std::string_view kFolder = "attention/sm90";

// In the order of BackwardKernel.
struct KernelNames {
  std::string_view name, header;
};
constexpr auto kBackwardKernels = std::to_array<KernelNames>({{"Assisted", "assisted_backward"},
                                                              {"Split", "split_backward"},
                                                              {"Lean", "lean_backward"},
                                                              {"Wide", "wide_backward"}});

// The template arguments of a pass's kernels.
std::string types_of(const Variant& variant, std::string_view tiling) {
  return fmt::format("{}, {}, {}, Rendered", operands_of(variant), tiling, features_of(variant));
}

jit::Source forward_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  const ForwardTiling t = forward_tiling(variant);
  const std::string types =
      types_of(variant, fmt::format("ForwardTiling{{{}, {}, {}, {}, {}, {}, {}, {}, {}}}", t.keys,
                                    t.stages, t.store_columns, t.holds_queries, t.ping_pong,
                                    t.groups, t.resident_blocks, t.heads, t.page_box_rows));
  const char* name = kernel_name(variant.pass);
  const auto [type, header] =
      variant.eight_bit ? KernelNames{"EightBit", "eight_bit_forward"} : KernelNames{"", "forward"};
  const std::string kernel =
      entry_point(name, fmt::format("{}, {}", t.threads(), t.resident_blocks), "ForwardArguments",
                  fmt::format("run_roles<{}Forward<{}>>(arguments)", type, types));
  return jit::unit(name, kFolder, header, program_text(program, variant) + kernel, device);
}

jit::Source backward_source(const Program& program, const Variant& variant,
                            const runtime::DeviceInfo& device) {
  const BackwardTiling t = backward_tiling(variant);
  const auto [kernel, header] = kBackwardKernels.at(static_cast<size_t>(t.kernel));
  const std::string types = types_of(
      variant, fmt::format("BackwardTiling{{BackwardKernel::k{}, {}, {}, {}, {}, {}}}", kernel,
                           t.stages, t.store_columns, t.reads_early, t.parts, t.key_stages));
  const char* name = kernel_name(variant.pass);
  std::string text = program_text(program, variant);
  text += entry_point(name, fmt::format("{}, 1", t.threads()), "BackwardArguments",
                      fmt::format("run_roles<{}Backward<{}>>(arguments)", kernel, types));
  text += entry_point(
      kPrepareKernel, "kSupportThreads, 6", "SupportArguments",
      for_each_item(variant, fmt::format("prepare_backward<{}>(arguments, item)", types)));
  return jit::unit(name, kFolder, header, text, device);
}

}  // namespace

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  const auto source_of = variant.pass == Pass::kForward ? forward_source : backward_source;
  return source_of(program, variant, device);
}

jit::Source finish_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const std::string call = fmt::format("finish_backward<{}, {}, {}>(arguments, item)",
                                       operands_of(variant), variant.packed, variant.period);
  const std::string kernel = entry_point(kFinishKernel, "kSupportThreads", "SupportArguments",
                                         for_each_item(variant, call));
  return jit::unit(kFinishKernel, kFolder, "finish", kernel, device);
}

jit::Source shares_source(DType dtype, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_shares", kFolder, "key_shares", "kSupportThreads",
                            "SharesArguments",
                            fmt::format("add_shares<{}>", jit::device_type(dtype)), device);
}

}  // namespace keel::attention::sm90
