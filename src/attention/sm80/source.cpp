#include "attention/sm80/source.h"

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "attention/sm80/plan.h"
#include "jit/spelling.h"

namespace keel::attention::sm80 {
namespace {

// How the kernels of one precision are called, with {types}, {operands} and {packed}.
struct Calls {
  std::string_view folder;
  std::string_view forward, prepare, query_gradient, key_gradient, finish;
};

constexpr Calls kHalfCalls{.folder = "",
                           .forward = "Forward<{types}>(arguments, item).run()",
                           .prepare = "prepare<{operands}, Rendered>(arguments, item)",
                           .query_gradient = "query_gradient<{types}>(arguments, item)",
                           .key_gradient = "KeyGradient<{types}>(arguments, item).run()",
                           .finish = "finish<{operands}, {packed}>(arguments, item)"};

constexpr Calls kFloat32Calls{.folder = "float32/",
                              .forward = "float32::forward<{types}>(arguments, item)",
                              .prepare = "float32::prepare<{packed}>(arguments, item)",
                              .query_gradient = "float32::query_gradient<{types}>(arguments, item)",
                              .key_gradient = "float32::key_gradient<{types}>(arguments, item)",
                              .finish = ""};

// Without a `tiling`, one of the small kernels.
std::string kernel_text(std::string_view name, std::string_view call, const Variant& variant,
                        const Tiling& tiling = {}) {
  const std::string operands = operands_of(variant);
  const std::string types =
      fmt::format("{}, Tiling{{{}, {}, {}, {}}}, {}, Rendered", operands, tiling.held,
                  tiling.streamed, tiling.warps, tiling.stages, features_of(variant));
  const std::string statement =
      fmt::format(fmt::runtime(call), fmt::arg("types", types), fmt::arg("operands", operands),
                  fmt::arg("packed", variant.packed));
  return jit::entry_point(
      name, tiling.warps == 0 ? "kSupportThreads" : fmt::format("{}, 1", tiling.threads()),
      variant.pass == Pass::kForward ? "ForwardArguments" : "BackwardArguments",
      for_each_item(variant, statement));
}

}  // namespace

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  const Calls& calls = variant.operands.dtype == DType::kFloat32 ? kFloat32Calls : kHalfCalls;
  const char* name = kernel_name(variant.pass);
  const bool is_forward = variant.pass == Pass::kForward;
  const auto tiling = [&](Job job) { return tiling_of(job, variant, device); };
  std::string text = program_text(program, variant);
  if (is_forward) {
    text += kernel_text(name, calls.forward, variant, tiling(Job::kOutput));
  } else {
    text += kernel_text(kPrepareKernel, calls.prepare, variant);
    text += kernel_text(name, calls.key_gradient, variant, tiling(Job::kKeyGradient));
    text += sums_atomically(variant) ? kernel_text(kFinishKernel, calls.finish, variant)
                                     : kernel_text(kQueryGradientKernel, calls.query_gradient,
                                                   variant, tiling(Job::kQueryGradient));
  }
  const std::string header = fmt::format("{}{}", calls.folder, is_forward ? "forward" : "backward");
  return jit::unit(name, "attention/sm80", header, text, device);
}

}  // namespace keel::attention::sm80
