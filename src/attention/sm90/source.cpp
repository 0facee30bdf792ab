#include "attention/sm90/source.h"

#include <fmt/format.h>

#include <utility>

#include "attention/sm90/plan.h"
#include "jit/spelling.h"

namespace keel::attention::sm90 {
namespace {

using jit::entry_point;

constexpr std::string_view kFolder = "attention/sm90";

// The kernel and its header.
std::pair<const char*, const char*> backward_kernel_for(int head_dim) {
  if (head_dim == kNarrowHeadDim) return {"NarrowBackward", "narrow_backward"};
  if (head_dim == kWideHeadDim) return {"WideBackward", "wide_backward"};
  return {"Backward", "backward"};
}

}  // namespace

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device) {
  const char* name = kernel_name(variant.pass);
  const std::string types = element_and_size(variant) + ", Rendered";
  const std::string features = features_of(variant);
  const bool backward = variant.pass == Pass::kBackward;
  const std::string bounds = fmt::format("{}, 1", block_threads(backward, variant.head_dim));
  std::string text = program_text(program, variant);
  if (!backward) {
    text += entry_point(name, bounds, "ForwardArguments",
                        fmt::format("run_roles<Forward<{}, {}, {}>>(arguments)", types, features,
                                    key_tiles_of(variant).rows));
    return jit::unit(name, kFolder, "forward", text, device);
  }
  const auto [kernel, header] = backward_kernel_for(variant.head_dim);
  text += entry_point(name, bounds, "BackwardArguments",
                      fmt::format("run_roles<{}<{}, {}>>(arguments)", kernel, types, features));
  text += entry_point(kPrepareKernel, "kSupportThreads", "PrepareArguments",
                      fmt::format("prepare_backward<{}>(arguments)", types));
  return jit::unit(name, kFolder, header, text, device);
}

jit::Source finish_source(const Variant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source(kFinishKernel, kFolder, "support", "kSupportThreads", "FinishArguments",
                            fmt::format("finish_backward<{}>", element_and_size(variant)), device);
}

}  // namespace keel::attention::sm90
