// Decoding of JPEG files, a batch at a time. docs/reference/jpeg.md says what each back end takes.
//
// Wrong arguments throw std::invalid_argument. A bad file does not: it gets an error of its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::jpeg {

using File = std::span<const uint8_t>;  // In host memory.

enum class Mode : uint8_t { kUnchanged, kGray, kRgb };

enum class Backend : uint8_t { kAuto, kCpu, kCuda, kNvjpeg, kRocjpeg };

// A few hundred bytes can ask for gigabytes, or for hours. Such a file is refused by its header.
struct Limits {
  int64_t pixels = int64_t{1} << 28;
  int scans = 256;
};

struct Options {
  Mode mode = Mode::kUnchanged;
  Device device;
  bool apply_exif_orientation = false;
  Backend backend = Backend::kAuto;
  Limits limits;
  bool amd = false;  // The device is an AMD GPU, and the thread's current one.
  // A file that has lost pixels gives what it still holds, in place of an error.
  bool partial = false;
};

// Of a contiguous uint8 image, after any orientation.
struct Shape {
  int channels = 0;
  int height = 0;
  int width = 0;

  int64_t bytes() const { return int64_t{channels} * height * width; }
};

// A rectangle of pixels.
struct Box {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
};

struct Outcome {
  Backend backend = Backend::kCpu;   // The one that had the last word.
  std::string declined;              // Why the back end that was asked for passed the file on.
  std::optional<std::string> error;  // Why there is no image.
};

// What a file's header says, and what `decode` would do with it.
struct Info {
  Shape shape;
  std::string process;      // "baseline", "extended", "progressive" or "lossless".
  std::string color_space;  // "gray", "YCbCr", "RGB", "CMYK", "YCCK" or "unknown".
  bool arithmetic = false;
  int precision = 0;
  int orientation = 1;
  int scans = 0;
  std::vector<std::pair<int, int>> sampling;  // Horizontal and vertical, for each component.
  Outcome outcome;                            // If it has an error, the rest is not set.
};

// Returns memory on the options' device for the image of one file, or throws. It is called on the
// calling thread, at most once for each file.
using AllocateImage = std::function<uint8_t*(size_t index, const Shape& shape)>;

// The library has no kernels for AMD GPUs, so there the caller finishes the images. rocJPEG's come
// as they are stored: luma, then any chroma, each in the top left corner of a plane of the buffer.
// The CPU's come in host memory.
struct Planes {
  Shape buffer;
  Shape image;         // What to make of them, before the orientation.
  int horizontal = 1;  // Pixels for each chroma sample.
  int vertical = 1;
  int orientation = 1;  // The one to apply.
};

// Returns memory on the AMD GPU for the buffer, aligned to 16 bytes, or throws. Should rocJPEG fail
// on the file, AllocateImage is called for it afterwards.
using AllocatePlanes = std::function<uint8_t*(size_t index, const Planes& planes)>;

// Several threads queue work, so the stream must not be cudaStreamPerThread.
// On a GPU the images are ready in the order of the context's stream. The call waits for that
// stream, since only the GPU can tell whether a file's entropy-coded data is sound.
std::vector<Outcome> decode(std::span<const File> files, const Options& options,
                            const AllocateImage& allocate, const Context& context,
                            const AllocatePlanes& allocate_planes = {});

// Needs no GPU, whatever the options' device.
Info inspect(File file, const Options& options);

// Each image's shape, from its header alone. It is all zeros if the header rules the file out.
std::vector<Shape> measure(std::span<const File> files, const Options& options,
                           const Context& context);

}  // namespace keel::jpeg
