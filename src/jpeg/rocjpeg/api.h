// The part of rocJPEG 1 (ROCm 7) that is used here, opened on first use. It is declared here so
// that the build needs no ROCm.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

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

  KEEL_BIND_AS(create, rocJpegCreate, Status(Engine, int device, Handle**));
  KEEL_BIND_AS(destroy, rocJpegDestroy, Status(Handle*));
  KEEL_BIND_AS(create_parsed, rocJpegStreamCreate, Status(ParsedFile**));
  KEEL_BIND_AS(destroy_parsed, rocJpegStreamDestroy, Status(ParsedFile*));
  KEEL_BIND_AS(parse, rocJpegStreamParse, Status(const uint8_t* file, size_t size, ParsedFile*));
  // It writes on a stream of its own, and waits for that. Each array has `count` elements.
  KEEL_BIND_AS(decode_batch, rocJpegDecodeBatched,
               Status(Handle*, ParsedFile**, int count, const Parameters*, Image*));
  KEEL_BIND_AS(error_name, rocJpegGetErrorName, const char*(Status));
  // HIP's, from the runtime that rocJPEG itself loads. Zero is success.
  KEEL_BIND_AS(wait_for_stream, hipStreamSynchronize, int(void* stream));
};

// Names the copy to try before the system's. It counts only before the library is opened.
void prefer_library(std::string library);

// Throws if the library is not found. Touches no GPU.
const Api& api();

}  // namespace keel::jpeg::rocjpeg
