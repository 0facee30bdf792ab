#include "attention/sm90/kernels.h"

#include <future>
#include <tuple>

#include "attention/sm90/source.h"
#include "base/memo.h"
#include "jit/modules.h"

namespace keel::attention::sm90 {
namespace {

struct ProgramKey {
  std::weak_ptr<const Program> program;
  Variant variant;
  int device = 0;

  bool operator<(const ProgramKey& other) const {
    if (program.owner_before(other.program)) return true;
    if (other.program.owner_before(program)) return false;
    return std::tie(variant, device) < std::tie(other.variant, other.device);
  }
};

Memo<ProgramKey, std::shared_ptr<const ProgramKernels>>& program_memo() {
  static Memo<ProgramKey, std::shared_ptr<const ProgramKernels>> memo;
  return memo;
}

}  // namespace

std::shared_ptr<const ProgramKernels> program_kernels(const std::shared_ptr<const Program>& program,
                                                      const Variant& variant, int device) {
  auto& memo = program_memo();
  return memo.get({program, variant, device}, [&] {
    memo.forget_if([](const ProgramKey& key) { return key.program.expired(); });
    auto kernels = std::make_shared<ProgramKernels>();
    kernels->layout = layout_for(*program, variant);
    const auto module = jit::module_of(program_source(*program, kernels->layout, variant), device);
    kernels->pass = module.kernel(kernel_name(variant.pass));
    if (kernels->layout.has_tables()) kernels->fill_tables = module.kernel("keel_attention_tables");
    if (variant.pass == Pass::kBackward) {
      kernels->prepare_backward = module.kernel("keel_attention_prepare");
      if (variant.dtype == DType::kFloat32) {
        kernels->query_gradient = module.kernel("keel_attention_query_gradient");
      }
      if (!kernels->layout.sum_tables.empty()) {
        kernels->scatter_sums = module.kernel("keel_attention_scatter");
      }
    }
    return kernels;
  });
}

void compile_together(const std::shared_ptr<const Program>& program, const Variant& forward,
                      const Variant& backward, int device) {
  if (program_memo().contains({program, forward, device})) return;
  const auto other = std::async([&] { program_kernels(program, backward, device); });
  program_kernels(program, forward, device);
  if (backward.dtype != DType::kFloat32) support_kernels(backward, device);
  other.wait();  // An error there is left for the backward pass to meet again.
}

SupportKernels support_kernels(const Variant& variant, int device) {
  static Memo<std::tuple<DType, int, int>, SupportKernels> memo;
  return memo.get({variant.dtype, variant.head_dim, device}, [&] {
    const auto module = jit::module_of(support_source(variant.dtype, variant.head_dim), device);
    return SupportKernels{module.kernel("keel_attention_finish"),
                          module.kernel("keel_attention_copy")};
  });
}

}  // namespace keel::attention::sm90
