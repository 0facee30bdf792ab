// Operators about the library itself. Each family registers its own in its own file.

#include <chrono>
#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "jit/cache.h"
#include "jit/compile.h"
#include "jit/no_compile.h"
#include "jit/nvrtc.h"
#include "jit/upkeep.h"
#include "jpeg/nvjpeg/api.h"
#include "jpeg/rocjpeg/api.h"
#include "json.h"
#include "operators.h"
#include "runtime/fault_log.h"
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
  Json rows = Json::array();
  for (const jit::Entry& entry : entries) {
    const jit::Recipe recipe = entry.recipe.value_or(jit::Recipe{});
    const auto used = std::chrono::file_clock::to_sys(entry.used).time_since_epoch();
    rows.push_back({entry.path.filename().native(), name_of(entry.state), recipe.source.name,
                    recipe.source.architecture, recipe.compiler, entry.bytes,
                    std::chrono::duration<double>(used).count()});
  }
  return json_tensor(rows);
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

KEEL_REGISTER(as_operator<built_with_cuda>("_built_with_cuda"),
              as_operator<rocjpeg_path>("_rocjpeg_path"))

#if KEEL_WITH_CUDA
KEEL_REGISTER(as_operator<jit_statistics>("_jit_statistics"),
              as_operator<jit::prefer_nvrtc>("_prefer_nvrtc"),
              as_operator<runtime::leave_faults_to_other_threads>("_leave_faults_to_other_threads"),
              as_operator<kernel_cache_folder>("_kernel_cache_folder"),
              as_operator<compile_kernel>("_compile_kernel"),
              as_operator<list_kernel_cache>("_list_kernel_cache"),
              as_operator<clear_kernel_cache>("_clear_kernel_cache"),
              as_operator<share_kernel_cache>("_share_kernel_cache"),
              as_operator<recompile_kernels>("_recompile_kernels"),
              as_operator<jit::is_compiling_forbidden>("_is_compiling_forbidden"),
              as_operator<nvrtc_identity>("_nvrtc_identity"),
              as_operator<nvjpeg_path>("_nvjpeg_path"))
#endif

}  // namespace keel::torch_binding
