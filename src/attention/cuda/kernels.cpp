#include "attention/cuda/kernels.h"

#include <future>
#include <tuple>
#include <vector>

#include "base/memo.h"
#include "jit/modules.h"

namespace keel::attention::cuda {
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

std::shared_ptr<const ProgramKernels> program_kernels(SourceOf source_of,
                                                      const std::shared_ptr<const Program>& program,
                                                      const Variant& variant, int device) {
  auto& memo = program_memo();
  return memo.get({program, variant, device}, [&] {
    memo.forget_if([](const ProgramKey& key) { return key.program.expired(); });
    const jit::Source source = source_of(*program, variant, runtime::device_info(device));
    const runtime::Module module = jit::module_of(source, device);
    const auto if_defined = [&](const char* name) {
      return source.text.find(name) == std::string::npos ? runtime::Kernel{} : module.kernel(name);
    };
    return std::make_shared<const ProgramKernels>(
        ProgramKernels{.layout = layout_for(*program, variant),
                       .pass = module.kernel(kernel_name(variant.pass)),
                       .fill_tables = if_defined(kTablesKernel),
                       .coarsen = if_defined(kCoarsenKernel),
                       .prepare_backward = if_defined(kPrepareKernel),
                       .scatter_sums = if_defined(kScatterKernel),
                       .query_gradient = if_defined(kQueryGradientKernel),
                       .finish_backward = if_defined(kFinishKernel)});
  });
}

bool is_compiled(const std::shared_ptr<const Program>& program, const Variant& variant,
                 int device) {
  return program_memo().contains({program, variant, device});
}

void compile_together(SourceOf source_of, const std::shared_ptr<const Program>& program,
                      std::span<const Variant> variants, int device,
                      const std::function<void()>& meanwhile) {
  std::vector<std::future<void>> threads;  // Each waits when it is destroyed.
  threads.reserve(variants.size());
  for (const Variant& variant : variants) {
    threads.push_back(std::async(std::launch::async,
                                 [&] { program_kernels(source_of, program, variant, device); }));
  }
  meanwhile();
}

}  // namespace keel::attention::cuda
