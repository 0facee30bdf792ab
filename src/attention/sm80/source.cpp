#include "attention/sm80/source.h"

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "attention/sm80/plan.h"
#include "jit/spelling.h"

namespace keel::attention::sm80 {
namespace {

// How the kernels of one precision are called, with {tiling}, {features}, {element} and {width}.
struct Calls {
  std::string_view folder;
  std::string_view forward, prepare, query_gradient, key_gradient, finish;
};

constexpr Calls kHalfCalls{
    .folder = "",
    .forward = "Forward<{element}, {tiling}, {features}, Rendered>(arguments).run()",
    .prepare = "prepare<{element}, {width}, Rendered>(arguments)",
    .query_gradient = "query_gradient<{element}, {tiling}, {features}, Rendered>(arguments)",
    .key_gradient = "KeyGradient<{element}, {tiling}, {features}, Rendered>(arguments).run()",
    .finish = "finish<{element}, {width}>(arguments)"};

constexpr Calls kFloat32Calls{
    .folder = "float32/",
    .forward = "float32::forward<{tiling}, {features}, Rendered>(arguments)",
    .prepare = "float32::prepare(arguments)",
    .query_gradient = "float32::query_gradient<{tiling}, {features}, Rendered>(arguments)",
    .key_gradient = "float32::key_gradient<{tiling}, {features}, Rendered>(arguments)",
    .finish = ""};

// Without a `tiling`, one of the small kernels.
std::string kernel_text(std::string_view name, std::string_view call, const Variant& variant,
                        const Tiling& tiling = {}) {
  const std::string statement = fmt::format(
      fmt::runtime(call), fmt::arg("element", jit::device_type(variant.dtype)),
      fmt::arg("width", variant.head_dim),
      fmt::arg("tiling", fmt::format("Tiling{{{}, {}, {}, {}, {}}}", tiling.width, tiling.held,
                                     tiling.streamed, tiling.warps, tiling.stages)),
      fmt::arg("features", features_of(variant)));
  return jit::entry_point(
      name, tiling.warps == 0 ? "kSupportThreads" : fmt::format("{}, 1", tiling.threads()),
      variant.pass == Pass::kForward ? "ForwardArguments" : "BackwardArguments", statement);
}

}  // namespace

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  const Calls& calls = variant.dtype == DType::kFloat32 ? kFloat32Calls : kHalfCalls;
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
