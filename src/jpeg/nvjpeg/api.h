// The part of nvJPEG that is used here, opened on first use. It is declared here so that the build
// needs no nvjpeg.h, which tests/jpeg/nvjpeg/api_test.cpp compares it with.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "base/shared_library.h"

namespace keel::jpeg::nvjpeg {

struct Handle;
struct State;
struct ParsedFile;

enum class Status : int { kSuccess = 0, kOutOfMemory = 5, kIncompleteBitstream = 10 };
enum class Property : int { kMajorVersion = 0, kMinorVersion = 1 };
enum class Engine : int { kDefault = 0, kHardware = 3 };
enum class Format : int { kLuma = 2, kPlanarRgb = 3 };

inline constexpr unsigned kInterpolateChroma = 1U << 5;  // From version 12.1 on.

struct Image {
  std::array<uint8_t*, 4> planes{};
  std::array<size_t, 4> pitches{};
};

// The member, nvJPEG's name and the parameters of each function. All return a Status.
#define KEEL_NVJPEG_FUNCTIONS(X)                                                                 \
  X(get_property, nvjpegGetProperty, Property, int* value)                                       \
  X(create, nvjpegCreateEx, Engine, void* device_allocator, void* pinned_allocator,              \
    unsigned flags, Handle**)                                                                    \
  X(destroy, nvjpegDestroy, Handle*)                                                             \
  X(create_state, nvjpegJpegStateCreate, Handle*, State**)                                       \
  X(destroy_state, nvjpegJpegStateDestroy, State*)                                               \
  X(create_parsed, nvjpegJpegStreamCreate, Handle*, ParsedFile**)                                \
  X(destroy_parsed, nvjpegJpegStreamDestroy, ParsedFile*)                                        \
  X(parse_header, nvjpegJpegStreamParseHeader, Handle*, const uint8_t* file, size_t size,        \
    ParsedFile*)                                                                                 \
  X(check_support, nvjpegDecodeBatchedSupported, Handle*, ParsedFile*, int* zero_if_supported)   \
  X(begin_batch, nvjpegDecodeBatchedInitialize, Handle*, State*, int count, int threads, Format) \
  X(decode_batch, nvjpegDecodeBatched, Handle*, State*, const uint8_t* const* files,             \
    const size_t* sizes, Image* images, void* stream)

struct Api {
  SharedLibrary library;

#define KEEL_NVJPEG_MEMBER(member, name, ...) \
  Status (*member)(__VA_ARGS__) = library.find<Status(__VA_ARGS__)>(#name);
  KEEL_NVJPEG_FUNCTIONS(KEEL_NVJPEG_MEMBER)
#undef KEEL_NVJPEG_MEMBER
};

// Throws if the library is not found. Touches no GPU.
const Api& api();

std::string describe(Status status);

}  // namespace keel::jpeg::nvjpeg
