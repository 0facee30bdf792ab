#include "convert.h"

#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/out_of_memory.h"
#include "base/shared_library.h"
#include "base/stall_guard.h"
#include "base/view.h"

namespace keel::torch_binding {
namespace {

using torch::headeronly::ScalarType;

// torch's code for each dtype, with the most usual first.
const auto kDTypes = std::to_array<std::pair<DType, int32_t>>({
    {DType::kBFloat16, aoti_torch_dtype_bfloat16()},
    {DType::kFloat32, aoti_torch_dtype_float32()},
    {DType::kFloat16, aoti_torch_dtype_float16()},
    {DType::kFloat64, aoti_torch_dtype_float64()},
    {DType::kBool, aoti_torch_dtype_bool()},
    {DType::kUInt8, aoti_torch_dtype_uint8()},
    {DType::kInt8, aoti_torch_dtype_int8()},
    {DType::kInt16, aoti_torch_dtype_int16()},
    {DType::kInt32, aoti_torch_dtype_int32()},
    {DType::kInt64, aoti_torch_dtype_int64()},
    {DType::kFloat8E4M3, aoti_torch_dtype_float8_e4m3fn()},
    {DType::kFloat8E5M2, aoti_torch_dtype_float8_e5m2()},
});

DType dtype_with_code(int32_t code) {
  const auto* known = std::ranges::find(kDTypes, code, &std::pair<DType, int32_t>::second);
  if (known != kDTypes.end()) return known->first;
  throw std::invalid_argument(fmt::format(
      "torchkeel: a tensor's dtype must be bool, uint8, a signed integer, float8_e4m3fn, "
      "float8_e5m2, float16, bfloat16, float32 or float64, got {}",
      torch::headeronly::toString(static_cast<ScalarType>(code))));
}

int32_t code_of(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &std::pair<DType, int32_t>::first)->second;
}

DType dtype_in(const Tensor& tensor) {
  // Tensor::scalar_type() has an error of its own for dtypes newer than the target version.
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return dtype_with_code(code);
}

Device device_of(const Tensor& tensor) {
  if (tensor.is_cpu()) return {};
  if (tensor.is_cuda()) return {.kind = Device::Kind::kCuda, .index = tensor.get_device_index()};
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  throw std::invalid_argument(
      fmt::format("torchkeel: a tensor must be on the CPU or a CUDA device, got {}",
                  type == aoti_torch_device_type_meta() ? std::string("meta")
                                                        : fmt::format("device type {}", type)));
}

bool is_strided(const Tensor& tensor) {
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  return layout == aoti_torch_layout_strided();
}

// The shim is in a library that CPU builds of torch lack, so it cannot be linked.
void* current_stream(int device) {
  using Shim = AOTITorchError(int32_t device, void** stream);
  static Shim* const shim = [] {
    if (const auto library = SharedLibrary::already_open("libtorch_cuda.so")) {
      return library->find<Shim>("aoti_torch_get_current_cuda_stream");
    }
    fail("torchkeel: GPU tensors need a CUDA build of torch");
  }();
  void* stream = nullptr;
  if (shim(device, &stream) != TORCH_SUCCESS) {
    fail("torchkeel: torch could not give the current stream of cuda:{}", device);
  }
  return stream;
}

// Older versions of torch only log why a shim failed.
std::string_view last_shim_error() {
  static const auto what = reinterpret_cast<const char* (*)()>(
      dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace"));
  return what != nullptr ? what() : "";
}

int64_t bytes_in(const TensorView& layout) {
  return checked_product({layout.numel(), size_of(layout.dtype)});
}

// torch's OpenMP threads do not survive fork, and a child that waits for them hangs.
std::atomic<bool> in_forked_child = false;
const int kForkWatch = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

void run_on_torch_threads(int count, const std::function<void(int)>& work) {
  torch::stable::parallel_for(0, count, /*grain_size=*/1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker));
  });
}

void run_workers(int count, const std::function<void(int)>& work) {
  static StallGuard guard;
  guard.run(run_on_torch_threads, count, work);
}

}  // namespace

DType dtype_of(ScalarType type) { return dtype_with_code(static_cast<int32_t>(type)); }

TensorView view(const Tensor& tensor) {
  require(tensor.defined(), "torchkeel: expected a tensor, got None");
  require(is_strided(tensor), "torchkeel: a tensor must be dense, got a sparse or opaque layout");
  const int64_t rank = tensor.dim();
  require(rank <= kMaxRank, "torchkeel: a tensor may have at most {} dimensions, got {}", kMaxRank,
          rank);

  TensorView result;
  result.dtype = dtype_in(tensor);
  result.device = device_of(tensor);
  result.data = tensor.data_ptr();
  result.rank = static_cast<int>(rank);
  std::ranges::copy(tensor.sizes(), result.sizes.begin());
  std::ranges::copy(tensor.strides(), result.strides.begin());
  return result;
}

std::optional<TensorView> view(const MaybeTensor& tensor) {
  return tensor ? std::optional(view(*tensor)) : std::nullopt;
}

std::vector<TensorView> views(const std::vector<Tensor>& tensors) {
  std::vector<TensorView> result;
  result.reserve(tensors.size());
  for (const Tensor& tensor : tensors) result.push_back(view(tensor));
  return result;
}

TensorView heads_first(TensorView tensor) {
  std::swap(tensor.sizes[1], tensor.sizes[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

TensorView contiguous_layout(DType dtype, Device device, std::span<const int64_t> sizes) {
  TensorView layout{.dtype = dtype, .device = device, .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, layout.sizes.begin());
  set_contiguous_strides(layout);
  return layout;
}

Tensor allocate(const TensorView& layout, const char* purpose) {
  const bool on_gpu = layout.device.kind == Device::Kind::kCuda;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          layout.rank, layout.sizes.data(), layout.strides.data(), code_of(layout.dtype),
          on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
          layout.device.index, &handle) != TORCH_SUCCESS) {
    const std::string place = on_gpu ? fmt::format("cuda:{}", layout.device.index) : "the CPU";
    const std::string_view cause = last_shim_error();
    // Programs that search for a batch size know the error by these words.
    fail_to_allocate(fmt::format("{} bytes of {} on {}", bytes_in(layout), purpose, place),
                     cause.empty() && on_gpu ? "CUDA out of memory." : cause);
  }
  return Tensor(handle);
}

Tensor allocate_bytes(std::span<const int64_t> sizes, Device device, const char* purpose) {
  return allocate(contiguous_layout(DType::kUInt8, device, sizes), purpose);
}

CallScope::CallScope(const Tensor& tensor) : CallScope(device_of(tensor)) {}

CallScope::CallScope(Device device) : device_(device) {
  if (device_.kind == Device::Kind::kCuda) {
    context_.stream = current_stream(device_.index);
    context_.allocate = [this](size_t bytes) { return take(bytes); };
  }
  context_.threads = static_cast<int>(torch::stable::get_num_threads());
  if (kForkWatch == 0 && !in_forked_child) context_.run_workers = run_workers;
}

TensorView CallScope::scratch(DType dtype, std::span<const int64_t> sizes) {
  TensorView result = contiguous_layout(dtype, device_, sizes);
  result.data = take(bytes_in(result));
  return result;
}

void* CallScope::take(size_t bytes) {
  const auto allocate_block = [&](size_t size) {
    const std::array sizes{static_cast<int64_t>(size)};
    const Tensor& block = scratch_.emplace_back(allocate_bytes(sizes, device_, "scratch space"));
    return std::span(static_cast<std::byte*>(block.data_ptr()), size);
  };
  // torch takes microseconds for each allocation, which a small call would notice.
  constexpr size_t kSmallestBlock = size_t{32} << 10;
  constexpr size_t kLargestShared = size_t{256} << 10;
  constexpr size_t kRoom = size_t{4} << 10;  // For the small requests that follow a larger one.
  constexpr int64_t kAlignment = 256;
  if (bytes > kLargestShared) return allocate_block(bytes).data();
  const size_t taken = round_up(static_cast<int64_t>(bytes), kAlignment);
  if (taken > spare_.size()) spare_ = allocate_block(std::max(kSmallestBlock, taken + kRoom));
  return std::exchange(spare_, spare_.subspan(taken)).data();
}

}  // namespace keel::torch_binding
