// Operators about the library itself. Each family registers its own in its own file.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <string>
#include <tuple>

#include "jit/cache.h"
#include "jit/compile.h"
#include "jit/nvrtc.h"
#include "jpeg/nvjpeg/api.h"
#include "jpeg/rocjpeg/api.h"
#include "text.h"

namespace keel::torch_binding {
namespace {

using torch::stable::Tensor;

bool built_with_cuda() { return KEEL_WITH_CUDA != 0; }

Tensor rocjpeg_path() { return tensor_of(jpeg::rocjpeg::api().library.path().native()); }

#if KEEL_WITH_CUDA
std::tuple<int64_t, int64_t> jit_statistics() {
  const jit::Statistics counts = jit::statistics();
  return {counts.compiles, counts.disk_hits};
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
  library.impl("_nvrtc_identity", TORCH_BOX(&nvrtc_identity));
  library.impl("_nvjpeg_path", TORCH_BOX(&nvjpeg_path));
#endif
}

}  // namespace keel::torch_binding
