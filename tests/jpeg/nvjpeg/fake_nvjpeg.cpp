#include "jpeg/nvjpeg/fake_nvjpeg.h"

#include <cstring>
#include <utility>

#include "jpeg/nvjpeg/api.h"
#include "runtime/fake_driver/fake_driver.h"

namespace keel::jpeg::nvjpeg {

struct Handle {
  bool is_hardware;
  int device;
};

struct State {
  int count = 0;  // Zero unless a batch has been begun.
  int planes = 0;
};

struct ParsedFile {
  uint8_t kind = 0;
};

namespace {

constexpr Status kInvalidParameter{2};
constexpr Status kBadJpeg{3};
constexpr Status kExecutionFailed{6};
constexpr Status kArchitectureMismatch{7};

template <class Object>
Status make(Object** object, Object value = {}) {
  *object = new Object(value);
  return Status::kSuccess;
}

template <class Object>
Status destroy(Object* object) {
  delete object;
  return Status::kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Status nvjpegGetProperty(Property property, int* value) {
  *value = property == Property::kMajorVersion ? 13 : 0;
  return Status::kSuccess;
}

Status nvjpegCreateEx(Engine engine, void*, void*, unsigned, Handle** handle) {
  const Handle made{engine == Engine::kHardware, fake_driver::current_device()};
  return made.is_hardware && made.device != 0 ? kArchitectureMismatch : make(handle, made);
}

Status nvjpegDestroy(Handle* handle) { return destroy(handle); }
Status nvjpegJpegStateCreate(Handle*, State** state) { return make(state); }
Status nvjpegJpegStateDestroy(State* state) { return destroy(state); }
Status nvjpegJpegStreamCreate(Handle*, ParsedFile** parsed) { return make(parsed); }
Status nvjpegJpegStreamDestroy(ParsedFile* parsed) { return destroy(parsed); }

Status nvjpegJpegStreamParseHeader(Handle*, const uint8_t* file, size_t, ParsedFile* parsed) {
  parsed->kind = *file;
  return Status::kSuccess;
}

Status nvjpegDecodeBatchedSupported(Handle*, ParsedFile* parsed, int* zero_if_supported) {
  *zero_if_supported = parsed->kind == fake_nvjpeg::kNeedsSoftware ? 1 : 0;
  return Status::kSuccess;
}

Status nvjpegDecodeBatchedInitialize(Handle*, State* state, int count, int, Format format) {
  *state = {count, format == Format::kLuma ? 1 : 3};
  return Status::kSuccess;
}

// It fails if the GPU is still busy, and leaves it busy. Each image is one row.
Status nvjpegDecodeBatched(Handle* handle, State* state, const uint8_t* const* files, const size_t*,
                           Image* images, void*) {
  using namespace fake_nvjpeg;
  const auto [count, planes] = std::exchange(*state, {});
  if (count == 0 || handle->device != fake_driver::current_device()) return kInvalidParameter;
  if (std::exchange(fake_driver::state().busy, true)) return kExecutionFailed;
  for (int index = 0; index < count; ++index) {
    const uint8_t kind = *files[index];
    if (kind == kBreaksBoth || (handle->is_hardware && kind != kFitsHardware)) return kBadJpeg;
    for (int plane = 0; plane < planes; ++plane) {
      std::memset(images[index].planes[plane], handle->is_hardware ? kByHardware : kBySoftware,
                  images[index].pitches[plane]);
    }
  }
  return Status::kSuccess;
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace keel::jpeg::nvjpeg
