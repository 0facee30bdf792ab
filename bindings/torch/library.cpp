// Operators about the library itself. Each family registers its own in its own file.
#include <fmt/format.h>
#include <torch/csrc/stable/library.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "boxed.h"
#include "jit/cache.h"
#include "jit/compile.h"
#include "jit/no_compile.h"
#include "jit/nvrtc.h"
#include "jit/upkeep.h"
#include "jpeg/nvjpeg/api.h"
#include "jpeg/rocjpeg/api.h"
#include "text.h"

namespace keel::torch_binding {
namespace {

bool built_with_cuda() { return KEEL_WITH_CUDA != 0; }

Tensor rocjpeg_path() { return tensor_of(jpeg::rocjpeg::api().library.path().native()); }

#if KEEL_WITH_CUDA
std::tuple<int64_t, int64_t> jit_statistics() {
  const jit::Statistics counts = jit::statistics();
  return {counts.compiles, counts.disk_hits};
}

// Each entry is an array of the fields of torchkeel.cache.Entry.
Tensor json_of_entries(const std::vector<jit::Entry>& entries) {
  std::vector<std::string> rows;
  for (const jit::Entry& entry : entries) {
    const jit::Recipe recipe = entry.recipe.value_or(jit::Recipe{});
    const auto used = std::chrono::file_clock::to_sys(entry.used).time_since_epoch();
    rows.push_back(fmt::format("[{},{},{},{},{},{},{}]", json_of(entry.path.filename().native()),
                               json_of(name_of(entry.state)), json_of(recipe.source.name),
                               json_of(recipe.source.architecture), json_of(recipe.compiler),
                               entry.bytes, std::chrono::duration<double>(used).count()));
  }
  return tensor_of(json_array(rows));
}

// Lets the tests put a kernel in the cache with no GPU.
void compile_kernel(std::string name, std::string text, std::string architecture) {
  jit::compile({std::move(name), std::move(text), std::move(architecture)});
}

Tensor list_kernel_cache() { return json_of_entries(jit::list_cache()); }
Tensor clear_kernel_cache(bool only_unusable) {
  return json_of_entries(jit::clear_cache(only_unusable));
}
void share_kernel_cache() { jit::Cache(jit::Cache::default_folder()).share(); }
void recompile_kernels(std::string folder) {
  jit::recompile(std::move(folder), CallScope(Device{}).context());
}

Tensor kernel_cache_folder() { return tensor_of(jit::Cache::default_folder().native()); }
Tensor nvrtc_identity() { return tensor_of(jit::nvrtc_identity()); }
Tensor nvjpeg_path() { return tensor_of(jpeg::nvjpeg::api().library.path().native()); }
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def("_built_with_cuda() -> bool");
  library.def("_jit_statistics() -> (int, int)");
  library.def("_prefer_nvrtc(str library) -> ()");
  library.def("_kernel_cache_folder() -> Tensor");
  library.def("_compile_kernel(str name, str text, str architecture) -> ()");
  library.def("_list_kernel_cache() -> Tensor");
  library.def("_clear_kernel_cache(bool only_unusable) -> Tensor");
  library.def("_share_kernel_cache() -> ()");
  library.def("_recompile_kernels(str folder) -> ()");
  library.def("_is_compiling_forbidden() -> bool");
  library.def("_nvrtc_identity() -> Tensor");
  library.def("_nvjpeg_path() -> Tensor");
  library.def("_rocjpeg_path() -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_built_with_cuda", TORCH_BOX(&built_with_cuda));
  library.impl("_rocjpeg_path", TORCH_BOX(&rocjpeg_path));
#if KEEL_WITH_CUDA
  library.impl("_jit_statistics", TORCH_BOX(&jit_statistics));
  library.impl("_prefer_nvrtc", TORCH_BOX(&jit::prefer_nvrtc));
  library.impl("_kernel_cache_folder", TORCH_BOX(&kernel_cache_folder));
  library.impl("_compile_kernel", KEEL_BOX(&compile_kernel));
  library.impl("_list_kernel_cache", KEEL_BOX(&list_kernel_cache));
  library.impl("_clear_kernel_cache", KEEL_BOX(&clear_kernel_cache));
  library.impl("_share_kernel_cache", KEEL_BOX(&share_kernel_cache));
  library.impl("_recompile_kernels", KEEL_BOX(&recompile_kernels));
  library.impl("_is_compiling_forbidden", KEEL_BOX(&jit::is_compiling_forbidden));
  library.impl("_nvrtc_identity", TORCH_BOX(&nvrtc_identity));
  library.impl("_nvjpeg_path", TORCH_BOX(&nvjpeg_path));
#endif
}

}  // namespace keel::torch_binding
