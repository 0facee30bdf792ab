#include "runtime/launch.h"

#include <array>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "base/error.h"
#include "runtime/device_info.h"
#include "runtime/driver.h"

namespace keel::runtime {

void Kernel::launch(const LaunchShape& shape, const Stream& stream, const void* arguments) const {
  const ContextScope context(stream);
  std::array parameters{const_cast<void*>(arguments)};  // The driver only copies from it.
  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {shape.cluster, 1, 1};
  }
  if (shape.starts_early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cooperative) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  }
  const CUlaunchConfig config{.gridDimX = shape.blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = shape.threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = shape.shared_bytes,
                              .hStream = static_cast<CUstream>(stream.handle),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  const CUresult result = driver().launch_kernel(&config, static_cast<CUfunction>(function_),
                                                 parameters.data(), nullptr);
  if (result == CUDA_SUCCESS) return;
  check(result, "launch",
        fmt::format("{} on cuda:{} with {} blocks, {} threads and {} bytes of shared memory", name_,
                    stream.device, shape.blocks, shape.threads, shape.shared_bytes));
}

// The driver puts off loading a function until it is looked up. If it has no memory then, every
// later lookup in that module fails with CUDA_ERROR_UNKNOWN, so the cubin is kept to make another.
class Module::Loader {
 public:
  Loader(int device, std::span<const char> cubin)
      : device_(device), cubin_(cubin.begin(), cubin.end()) {}

  Kernel kernel(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
    const RelaxedCaptureScope relaxed;
    const ContextScope context(device_);
    if (module_ == nullptr) load_module();
    try {
      kernels_[name] = {load_function(name), name};
    } catch (const std::runtime_error&) {
      if (!is_in_use_) driver().unload_module(module_);
      module_ = nullptr;
      throw;
    }
    is_in_use_ = true;
    return kernels_[name];
  }

 private:
  void load_module() {
    CUmodule loaded = nullptr;
    check(driver().load_module(&loaded, cubin_.data()), "load a kernel on",
          device_info(device_).name);
    module_ = loaded;
    is_in_use_ = false;
  }

  CUfunction load_function(const std::string& name) const {
    CUfunction function = nullptr;
    check(driver().module_function(&function, module_, name.c_str()), "load the kernel", name);
    int static_bytes = 0;
    check(driver().function_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
          "read the shared memory size of", name);
    check(
        driver().set_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        device_info(device_).shared_bytes_per_block - static_bytes),
        "raise the shared memory limit of", name);
    return function;
  }

  int device_;
  std::vector<char> cubin_;
  std::mutex mutex_;
  std::map<std::string, Kernel> kernels_;
  CUmodule module_ = nullptr;
  bool is_in_use_ = false;  // Some of the kernels are in `module_`.
};

Module::Module(int device, std::span<const char> cubin)
    : loader_(std::make_shared<Loader>(device, cubin)) {}

Kernel Module::kernel(const std::string& name) const { return loader_->kernel(name); }

void fill_bytes(void* data, unsigned char value, size_t bytes, const Stream& stream) {
  if (bytes == 0) return;
  const ContextScope context(stream);
  check(driver().memset_async(reinterpret_cast<CUdeviceptr>(data), value, bytes,
                              static_cast<CUstream>(stream.handle)),
        "fill GPU memory");
}

}  // namespace keel::runtime
