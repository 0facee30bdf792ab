#include "runtime/green_context.h"

#include <array>
#include <cstddef>

#include "runtime/driver.h"

namespace keel::runtime {
namespace {

// Green contexts came with CUDA 12.4. They are declared here, so that older headers will do.
struct GreenContext;

constexpr int kMultiprocessorResource = 1;

struct alignas(8) Resource {
  std::array<std::byte, 96> header;
  unsigned multiprocessors;
  std::array<std::byte, 44> rest;
};

using ContextOf = CUresult(CUstream, GreenContext**);
using ResourceOf = CUresult(GreenContext*, Resource*, int type);

// Both are null with an older driver.
struct Api {
  ContextOf* context_of = driver().library.find_or<ContextOf>("cuStreamGetGreenCtx", nullptr);
  ResourceOf* resource_of =
      driver().library.find_or<ResourceOf>("cuGreenCtxGetDevResource", nullptr);
};

const Api& api() {
  static const Api instance;
  return instance;
}

bool is_default(const Stream& stream) {
  return stream.handle == nullptr || stream.handle == CU_STREAM_LEGACY ||
         stream.handle == CU_STREAM_PER_THREAD;
}

// A driver that cannot answer has no green contexts, and nor has a thread with no context.
GreenContext* ask_for_green_context(const Stream& stream) {
  GreenContext* green = nullptr;
  if (api().context_of == nullptr) return nullptr;
  const CUresult result = api().context_of(static_cast<CUstream>(stream.handle), &green);
  return result == CUDA_SUCCESS ? green : nullptr;
}

GreenContext* green_context_of(const Stream& stream) {
  if (is_default(stream)) {
    return is_green_default_stream(stream) ? ask_for_green_context(stream) : nullptr;
  }
  const ContextScope context(stream.device);
  return ask_for_green_context(stream);
}

}  // namespace

std::optional<int> green_multiprocessors(const Stream& stream) {
  GreenContext* green = green_context_of(stream);
  if (green == nullptr) return std::nullopt;
  Resource resource{};
  check(api().resource_of(green, &resource, kMultiprocessorResource),
        "count a green context's multiprocessors");
  return static_cast<int>(resource.multiprocessors);
}

bool is_green_default_stream(const Stream& stream) {
  if (!is_default(stream) || ask_for_green_context(stream) == nullptr) return false;
  CUdevice current = 0;
  check(driver().context_device(&current), "find the current context's GPU");
  return current == device_handle(stream.device);
}

}  // namespace keel::runtime
