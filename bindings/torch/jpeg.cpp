// The private operators of python/torchkeel/image that read and decode files.
#include "keel/jpeg.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "convert.h"
#include "jpeg/nvjpeg/backend.h"
#include "jpeg/read_files.h"
#include "jpeg/rocjpeg/api.h"
#include "jpeg_arguments.h"
#include "json.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

// The tensors that the library writes into, by the index of their file.
class Buffers {
 public:
  explicit Buffers(int64_t count) : tensors_(count) {}

  uint8_t* allocate(size_t index, const jpeg::Shape& shape, Device device) {
    const std::array<int64_t, 3> dimensions{shape.channels, shape.height, shape.width};
    return static_cast<uint8_t*>(
        tensors_[index].emplace(allocate_bytes(dimensions, device, "pixels")).data_ptr());
  }

  // Returns the images of the good files, and then the outcomes' report.
  std::tuple<std::vector<Tensor>, int64_t, MaybeTensor> results(
      const std::vector<jpeg::Outcome>& outcomes) && {
    std::vector<Tensor> images;
    images.reserve(outcomes.size());
    for (size_t i = 0; i < outcomes.size(); ++i) {
      if (auto& image = tensors_[i]; image && !outcomes[i].error)
        images.push_back(std::move(*image));
    }
    return std::tuple_cat(std::tuple(std::move(images)), report_of(outcomes));
  }

 private:
  std::vector<MaybeTensor> tensors_;
};

std::tuple<std::vector<Tensor>, int64_t, MaybeTensor> decode_jpeg(
    int64_t addresses, int64_t sizes, int64_t count, int64_t mode, int64_t gpu, bool oriented,
    int64_t backend, int64_t max_pixels, int64_t max_scans, bool partial) {
  const jpeg::Options options =
      options_of(mode, gpu, oriented, backend, max_pixels, max_scans, partial);
  Buffers buffers(count);
  const auto allocate = [&](size_t index, const jpeg::Shape& shape) {
    return buffers.allocate(index, shape, options.device);
  };
  const std::vector<jpeg::Outcome> outcomes =
      jpeg::decode(files_at(addresses, sizes, count), options, allocate,
                   on_own_threads(CallScope(options.device).context()));
  return std::move(buffers).results(outcomes);
}

// A ROCm build of torch has no shim for its stream, so Python passes that. The planes go where
// `place` is. The last result describes each good file's planes, or is null for a finished image.
std::tuple<std::vector<Tensor>, int64_t, MaybeTensor, Tensor> decode_jpeg_on_amd(
    int64_t addresses, int64_t sizes, int64_t count, int64_t mode, int64_t gpu, bool oriented,
    int64_t backend, int64_t max_pixels, int64_t max_scans, bool partial, const Tensor& place,
    int64_t stream) {
  jpeg::Options options = options_of(mode, gpu, oriented, backend, max_pixels, max_scans, partial);
  options.amd = true;
  const CallScope host(Device{});
  Context context = on_own_threads(host.context());
  context.stream = std::bit_cast<void*>(stream);

  Buffers buffers(count);
  std::vector<Json> layouts(count);
  const auto allocate = [&](size_t index, const jpeg::Shape& shape) {
    layouts[index] = nullptr;
    return buffers.allocate(index, shape, Device{});
  };
  const auto allocate_planes = [&, device = view(place).device](size_t index,
                                                                const jpeg::Planes& planes) {
    layouts[index] = {planes.image.channels, planes.image.height, planes.image.width,
                      planes.horizontal,     planes.vertical,     planes.orientation};
    return buffers.allocate(index, planes.buffer, device);
  };
  const std::vector<jpeg::Outcome> outcomes =
      jpeg::decode(files_at(addresses, sizes, count), options, allocate, context, allocate_planes);

  Json good = Json::array();
  for (int64_t i = 0; i < count; ++i) {
    if (!outcomes[i].error) good.push_back(std::move(layouts[i]));
  }
  return std::tuple_cat(std::move(buffers).results(outcomes), std::tuple(json_tensor(good)));
}

Tensor inspect_jpeg(int64_t addresses, int64_t sizes, int64_t mode, int64_t gpu, bool oriented,
                    int64_t backend, int64_t max_pixels, int64_t max_scans, bool partial,
                    bool amd) {
  jpeg::Options options = options_of(mode, gpu, oriented, backend, max_pixels, max_scans, partial);
  options.amd = amd;
  const jpeg::Info info = jpeg::inspect(files_at(addresses, sizes, 1).front(), options);
  Json sampling = Json::array();
  for (const auto& [horizontal, vertical] : info.sampling)
    sampling.push_back({horizontal, vertical});
  return json_tensor({{"channels", info.shape.channels},
                      {"height", info.shape.height},
                      {"width", info.shape.width},
                      {"process", info.process},
                      {"color_space", info.color_space},
                      {"arithmetic", info.arithmetic},
                      {"precision", info.precision},
                      {"orientation", info.orientation},
                      {"scans", info.scans},
                      {"sampling", sampling},
                      {"outcome", json_of(info.outcome)}});
}

// `sides` is the address of a height and a width for each file. They are zero for a bad header.
void measure_jpegs(int64_t addresses, int64_t sizes, int64_t count, int64_t mode, int64_t /*gpu*/,
                   bool oriented, int64_t /*backend*/, int64_t max_pixels, int64_t max_scans,
                   bool partial, int64_t threads, int64_t sides) {
  const jpeg::Options options = options_of(mode, -1, oriented, 0, max_pixels, max_scans, partial);
  auto* next = std::bit_cast<int64_t*>(sides);
  for (const jpeg::Shape& shape :
       jpeg::measure(files_at(addresses, sizes, count), options, on_own_threads({}, threads))) {
    *next++ = shape.height;
    *next++ = shape.width;
  }
}

void find_file_sizes(int64_t paths, int64_t sizes, int64_t count, int64_t threads) {
  jpeg::find_sizes(array_at<const char*>(paths, count), array_at<int64_t>(sizes, count),
                   on_own_threads({}, threads));
}

void read_files(int64_t paths, int64_t targets, int64_t sizes, int64_t count, int64_t threads) {
  jpeg::read_files(array_at<const char*>(paths, count), array_at<uint8_t*>(targets, count),
                   array_at<int64_t>(sizes, count), on_own_threads({}, threads));
}

}  // namespace

KEEL_REGISTER(as_operator<decode_jpeg>("_decode_jpeg"), as_operator<inspect_jpeg>("_inspect_jpeg"),
              as_operator<measure_jpegs>("_measure_jpegs"),
              as_operator<find_file_sizes>("_find_file_sizes"),
              as_operator<read_files>("_read_files"),
              as_operator<decode_jpeg_on_amd>("_decode_jpeg_on_amd"),
              as_operator<jpeg::rocjpeg::prefer_library>("_prefer_rocjpeg"))

#if KEEL_WITH_CUDA
KEEL_REGISTER(as_operator<jpeg::nvjpeg::prefer_library>("_prefer_nvjpeg"),
              as_operator<jpeg::nvjpeg::hardware_image_count>("_nvjpeg_hardware_image_count"))
#endif

}  // namespace keel::torch_binding
