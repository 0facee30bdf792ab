// A stand-in for librocjpeg.so.1 whose "device memory" is the host's. It decodes with
// libjpeg-turbo, and is as strict as rocJPEG on an MI200. Its declarations follow rocjpeg.h and
// share nothing with src/jpeg/rocjpeg, so a mistake there shows here.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

// It needs <cstdio> first.
#include <jpeglib.h>

namespace {

enum Status {
  kSuccess = 0,
  kInvalidParameter = -2,
  kBadJpeg = -3,
  kJpegNotSupported = -4,
  kOutOfMemory = -5,
  kExecutionFailed = -6,
  kNotImplemented = -12,
};

constexpr int kHardwareBackend = 0;
constexpr int kPlanarYuvOutput = 1;
constexpr int kLumaOutput = 2;
constexpr int kOutputFormats = 5;

constexpr int kDevices = 2;
constexpr int kSmallestSide = 64;
constexpr int kLargestSide = 4096;
constexpr uint32_t kPitchAlignment = 16;
constexpr int kSurfaces = 80;  // Of 3840 x 2160, in a spare gigabyte.
constexpr uint8_t kJunk = 0xA5;

struct Destination {
  uint8_t* channel[4];
  uint32_t pitch[4];
};

struct DecodeParams {
  int output_format;
  int16_t left, top, right, bottom;
  uint32_t target_width, target_height;
};

using Bytes = std::span<const uint8_t>;

struct Stream {
  Bytes file;  // Not copied, as in rocJPEG.
  int width = 0;
  int height = 0;
  std::vector<int> sampling;  // As in the frame header: 0x21 is 2 x 1.
};

struct Decoder {
  int device;
};

// What the tests read through rocJpegDoubleCount.
enum Counter {
  kDecoders,
  kStreams,
  kBatches,
  kImages,
  kRefusals,
  kLastDevice,
  kLastWait,
  kCounters
};
std::array<std::atomic<int>, kCounters> counters;

int word(Bytes bytes, size_t at) { return bytes[at] << 8 | bytes[at + 1]; }

bool huffman_tables_fit(Bytes body) {
  while (body.size() >= 17) {
    const size_t symbols = std::accumulate(&body[1], &body[16] + 1, size_t{0});
    const size_t most = body[0] >> 4 != 0 ? 162 : 12;
    if ((body[0] & 15) > 1 || symbols > most || 17 + symbols > body.size()) return false;
    body = body.subspan(17 + symbols);
  }
  return body.empty();
}

bool quantization_tables_fit(Bytes body) {
  for (size_t at = 0; at < body.size(); at += 65) {
    if (body[at] > 3) return false;  // The high half says that it has 16 bits.
  }
  return true;
}

// Like rocJPEG's, it knows only the baseline frame, and takes every marker to have a length.
bool parse(Stream& stream) {
  Bytes rest = stream.file;
  if (rest.size() < 2 || word(rest, 0) != 0xFFD8) return false;
  bool has_huffman = false;
  bool has_quantization = false;
  for (rest = rest.subspan(2); rest.size() >= 4; rest = rest.subspan(2 + word(rest, 2))) {
    const size_t length = word(rest, 2);
    if (length < 2 || 2 + length > rest.size()) return false;
    const Bytes body = rest.subspan(4, length - 2);
    const int marker = word(rest, 0);
    if (marker == 0xFFC0) {
      if (body.size() < 6 || body[5] > 3 || body.size() != 6U + 3 * body[5]) return false;
      stream.height = word(body, 1);
      stream.width = word(body, 3);
      for (size_t at = 7; at < body.size(); at += 3) stream.sampling.push_back(body[at]);
    }
    if (marker == 0xFFC4 && !huffman_tables_fit(body)) return false;
    if (marker == 0xFFDB && !quantization_tables_fit(body)) return false;
    has_huffman |= marker == 0xFFC4;
    has_quantization |= marker == 0xFFDB;
    if (marker == 0xFFDA) return has_huffman && has_quantization && !stream.sampling.empty();
  }
  return false;
}

bool is_supported(const Stream& stream) {
  const auto [shorter, longer] = std::minmax(stream.width, stream.height);
  if (shorter < kSmallestSide || longer > kLargestSide) return false;
  if (stream.sampling == std::vector{0x11}) return true;
  return std::ranges::any_of(std::array{0x11, 0x12, 0x21, 0x22}, [&](int luma) {
    return stream.sampling == std::vector{luma, 0x11, 0x11};
  });
}

struct Plane {
  size_t pitch;
  std::vector<uint8_t> samples;
};

// The samples before upsampling. Like hardware, it does not report a damaged scan.
std::vector<Plane> decode_planes(Bytes file) {
  jpeg_error_mgr errors;
  jpeg_decompress_struct info;
  info.err = jpeg_std_error(&errors);
  errors.output_message = [](j_common_ptr) {};
  errors.error_exit = [](j_common_ptr common) {
    jpeg_destroy(common);
    throw std::runtime_error("libjpeg-turbo gave up");
  };
  jpeg_create_decompress(&info);
  jpeg_mem_src(&info, file.data(), file.size());
  jpeg_read_header(&info, TRUE);
  info.raw_data_out = TRUE;
  jpeg_start_decompress(&info);

  const std::span components(info.comp_info, info.num_components);
  std::vector<Plane> planes;
  for (const jpeg_component_info& component : components) {
    const size_t pitch = size_t{component.width_in_blocks} * DCTSIZE;
    const size_t rows = size_t{info.total_iMCU_rows} * component.v_samp_factor * DCTSIZE;
    planes.push_back({pitch, std::vector<uint8_t>(pitch * rows)});
  }
  for (size_t band = 0; band < info.total_iMCU_rows; ++band) {
    std::array<std::array<JSAMPROW, size_t{2} * DCTSIZE>, 3> rows{};
    for (size_t index = 0; index < planes.size(); ++index) {
      const size_t count = static_cast<size_t>(components[index].v_samp_factor) * DCTSIZE;
      for (size_t row = 0; row < count; ++row) {
        rows[index][row] = &planes[index].samples[(band * count + row) * planes[index].pitch];
      }
    }
    std::array pointers{rows[0].data(), rows[1].data(), rows[2].data()};
    jpeg_read_raw_data(&info, pointers.data(), info.max_v_samp_factor * DCTSIZE);
  }
  jpeg_destroy_decompress(&info);
  return planes;
}

Status decode(const Stream& stream, const DecodeParams& params, const Destination& destination) {
  if (!is_supported(stream)) return kJpegNotSupported;
  if (params.output_format < 0 || params.output_format >= kOutputFormats) return kInvalidParameter;
  const bool is_whole = params.right == params.left && params.bottom == params.top &&
                        params.target_width == 0 && params.target_height == 0;
  const bool is_luma = params.output_format == kLumaOutput;
  if (!is_whole || (!is_luma && params.output_format != kPlanarYuvOutput)) return kNotImplemented;

  const std::vector<Plane> planes = decode_planes(stream.file);
  for (size_t index = 0; index < (is_luma ? 1 : planes.size()); ++index) {
    // Chroma sizes are rounded down, and both chroma planes take the first one's pitch.
    const uint32_t width = stream.width / (index == 0 ? 1 : stream.sampling[0] >> 4);
    const uint32_t height = stream.height / (index == 0 ? 1 : stream.sampling[0] & 15);
    const uint32_t pitch = destination.pitch[std::min<size_t>(index, 1)];
    uint8_t* target = destination.channel[index];
    if (target == nullptr || reinterpret_cast<uintptr_t>(target) % kPitchAlignment != 0 ||
        pitch % kPitchAlignment != 0 || pitch < width) {
      return kInvalidParameter;
    }
    for (size_t row = 0; row < height; ++row, target += pitch) {
      std::copy_n(&planes[index].samples[row * planes[index].pitch], width, target);
      std::fill(target + width, target + pitch, kJunk);  // rocJPEG copies whole pitches.
    }
  }
  ++counters[kImages];
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

// The handle is made even if the call fails, as in rocJPEG.
Status rocJpegCreate(int backend, int device, void** handle) {
  if (handle == nullptr) return kInvalidParameter;
  *handle = new Decoder{device};
  ++counters[kDecoders];
  if (device < 0 || device >= kDevices) return kInvalidParameter;
  return backend == kHardwareBackend ? kSuccess : kNotImplemented;
}

Status rocJpegDestroy(void* handle) {
  if (handle == nullptr) return kInvalidParameter;
  delete static_cast<Decoder*>(handle);
  --counters[kDecoders];
  return kSuccess;
}

Status rocJpegStreamCreate(void** stream) {
  if (stream == nullptr) return kInvalidParameter;
  *stream = new Stream;
  ++counters[kStreams];
  return kSuccess;
}

Status rocJpegStreamDestroy(void* stream) {
  if (stream == nullptr) return kInvalidParameter;
  delete static_cast<Stream*>(stream);
  --counters[kStreams];
  return kSuccess;
}

Status rocJpegStreamParse(const unsigned char* data, size_t length, void* handle) {
  if (data == nullptr || handle == nullptr) return kInvalidParameter;
  Stream& stream = *static_cast<Stream*>(handle) = Stream();
  stream.file = {data, length};
  if (parse(stream)) return kSuccess;
  ++counters[kRefusals];
  return kBadJpeg;
}

// The first file that fails ends the batch.
Status rocJpegDecodeBatched(void* handle, void** streams, int count, const DecodeParams* params,
                            Destination* destinations) {
  if (handle == nullptr || streams == nullptr || count <= 0 || params == nullptr ||
      destinations == nullptr) {
    return kInvalidParameter;
  }
  ++counters[kBatches];
  if (count > kSurfaces) return kOutOfMemory;
  counters[kLastDevice] = static_cast<Decoder*>(handle)->device;
  Status status = kSuccess;
  try {
    for (int index = 0; index < count && status == kSuccess; ++index) {
      status = decode(*static_cast<Stream*>(streams[index]), params[index], destinations[index]);
    }
  } catch (const std::runtime_error&) {
    status = kExecutionFailed;
  }
  if (status != kSuccess) ++counters[kRefusals];
  return status;
}

const char* rocJpegGetErrorName(Status status) {
  switch (status) {
    case kSuccess:
      return "ROCJPEG_STATUS_SUCCESS";
    case kInvalidParameter:
      return "ROCJPEG_STATUS_INVALID_PARAMETER";
    case kBadJpeg:
      return "ROCJPEG_STATUS_BAD_JPEG";
    case kJpegNotSupported:
      return "ROCJPEG_STATUS_JPEG_NOT_SUPPORTED";
    case kOutOfMemory:
      return "ROCJPEG_STATUS_OUTOF_MEMORY";
    case kExecutionFailed:
      return "ROCJPEG_STATUS_EXECUTION_FAILED";
    case kNotImplemented:
      return "ROCJPEG_STATUS_NOT_IMPLEMENTED";
  }
  return "UNKNOWN_ERROR";
}

// rocJPEG brings it in by depending on HIP. The tests' streams are small numbers.
int hipStreamSynchronize(void* stream) {
  counters[kLastWait] = static_cast<int>(reinterpret_cast<intptr_t>(stream));
  return 0;
}

int rocJpegDoubleCount(int counter) { return counters.at(counter); }
}
// NOLINTEND(readability-identifier-naming)
