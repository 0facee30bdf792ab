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

// X(member, symbol, type)
#define KEEL_NVJPEG_FUNCTIONS(X)                                                               \
  X(get_property, nvjpegGetProperty, Status(Property, int* value));                            \
  X(create, nvjpegCreateEx,                                                                    \
    Status(Engine, void* device_allocator, void* pinned_allocator, unsigned flags, Handle**)); \
  X(destroy, nvjpegDestroy, Status(Handle*));                                                  \
  X(create_state, nvjpegJpegStateCreate, Status(Handle*, State**));                            \
  X(destroy_state, nvjpegJpegStateDestroy, Status(State*));                                    \
  X(create_parsed, nvjpegJpegStreamCreate, Status(Handle*, ParsedFile**));                     \
  X(destroy_parsed, nvjpegJpegStreamDestroy, Status(ParsedFile*));                             \
  X(parse_header, nvjpegJpegStreamParseHeader,                                                 \
    Status(Handle*, const uint8_t* file, size_t size, ParsedFile*));                           \
  X(check_support, nvjpegDecodeBatchedSupported,                                               \
    Status(Handle*, ParsedFile*, int* zero_if_supported));                                     \
  X(begin_batch, nvjpegDecodeBatchedInitialize,                                                \
    Status(Handle*, State*, int count, int threads, Format));                                  \
  X(decode_batch, nvjpegDecodeBatched,                                                         \
    Status(Handle*, State*, const uint8_t* const* files, const size_t* sizes, Image* images,   \
           void* stream))

struct Api {
  SharedLibrary library;
  KEEL_NVJPEG_FUNCTIONS(KEEL_BIND_AS);
};

// Throws if the library is not found. Touches no GPU.
const Api& api();

std::string describe(Status status);

}  // namespace keel::jpeg::nvjpeg
