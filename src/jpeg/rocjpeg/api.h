// The part of rocJPEG 1 (ROCm 7) that is used here, opened on first use. It is declared here so
// that the build needs no ROCm.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/shared_library.h"

namespace keel::jpeg::rocjpeg {

struct Handle;
struct ParsedFile;

enum class Status : int { kSuccess = 0 };
enum class Engine : int { kHardware = 0 };
enum class Format : int { kPlanarYuv = 1, kLuma = 2 };

struct Image {
  std::array<uint8_t*, 4> planes{};
  std::array<uint32_t, 4> pitches{};
};

struct Parameters {
  Format format;
  std::array<int16_t, 4> crop{};  // Zeros mean the whole image, at its own size.
  std::array<uint32_t, 2> target_size{};
};

struct Api {
  SharedLibrary library;

#define KEEL_ROCJPEG_FUNCTION(result, member, name, ...) \
  result (*member)(__VA_ARGS__) = library.find<result(__VA_ARGS__)>(#name)
  KEEL_ROCJPEG_FUNCTION(Status, create, rocJpegCreate, Engine, int device, Handle**);
  KEEL_ROCJPEG_FUNCTION(Status, destroy, rocJpegDestroy, Handle*);
  KEEL_ROCJPEG_FUNCTION(Status, create_parsed, rocJpegStreamCreate, ParsedFile**);
  KEEL_ROCJPEG_FUNCTION(Status, destroy_parsed, rocJpegStreamDestroy, ParsedFile*);
  KEEL_ROCJPEG_FUNCTION(Status, parse, rocJpegStreamParse, const uint8_t* file, size_t size,
                        ParsedFile*);
  // It writes on a stream of its own, and waits for that. Each array has `count` elements.
  KEEL_ROCJPEG_FUNCTION(Status, decode_batch, rocJpegDecodeBatched, Handle*, ParsedFile**,
                        int count, const Parameters*, Image*);
  KEEL_ROCJPEG_FUNCTION(const char*, error_name, rocJpegGetErrorName, Status);
  // HIP's, from the runtime that rocJPEG itself loads. Zero is success.
  KEEL_ROCJPEG_FUNCTION(int, wait_for_stream, hipStreamSynchronize, void* stream);
#undef KEEL_ROCJPEG_FUNCTION
};

// Throws if the library is not found. Touches no GPU.
const Api& api();

}  // namespace keel::jpeg::rocjpeg
