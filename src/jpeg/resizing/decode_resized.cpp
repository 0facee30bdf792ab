// From files to a batch in one call, with the images in scratch memory.
#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <new>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "base/argument.h"
#include "base/backend.h"
#include "base/cpu/buffer.h"
#include "base/out_of_memory.h"
#include "base/parallel.h"
#include "jpeg/decode_boxes.h"
#include "jpeg/resizing/arguments.h"
#include "jpeg/resizing/batch.h"
#include "keel/resize.h"

#if KEEL_WITH_CUDA
#include "runtime/call_stream.h"
#include "runtime/transfer.h"
#endif

namespace keel::jpeg {
namespace {

constexpr std::string_view kOp = "decode_resized";

struct Call {
  std::span<const File> files;
  std::span<const FileCrop> crops;
  Options options;
  const Normalization& normalization;
  const TensorView& batch;
  Interpolation interpolation;

  int64_t place_bytes() const {
    return resizing::kChannels * batch.sizes[2] * batch.sizes[3] * size_of(batch.dtype);
  }

  TensorView place_of(size_t index) const {
    TensorView place = batch;
    place.sizes[0] = 1;
    place.data = static_cast<uint8_t*>(batch.data) + index * place_bytes();
    return place;
  }
};

Crop crop_of(uint8_t* pixels, const Shape& shape, const Box& box, bool flip, Device device) {
  TensorView image{.data = pixels,
                   .dtype = DType::kUInt8,
                   .device = device,
                   .rank = 3,
                   .sizes = {shape.channels, shape.height, shape.width}};
  set_contiguous_strides(image);
  return {image, box.top, box.left, box.height, box.width, flip};
}

// The crop is resized while it is still in the cache.
Outcome load_one(const Call& call, size_t index, const Context& context) {
  std::optional<Buffer<uint8_t>> pixels;
  Crop crop;
  const auto allocate = [&](size_t /*index*/, const Shape& shape, const Box& box) {
    try {
      pixels.emplace(shape.bytes());
    } catch (const std::bad_alloc&) {
      fail_for_memory("could not allocate {} bytes of pixels on the CPU", shape.bytes());
    }
    crop = crop_of(pixels->data(), shape, box, call.crops[index].flip, {});
    return pixels->data();
  };
  Outcome outcome = decode_boxes(call.files.subspan(index, 1), {&call.crops[index].box, 1},
                                 call.options, allocate, context)
                        .front();
  const TensorView place = call.place_of(index);
  if (outcome.error) {
    std::memset(place.data, 0, call.place_bytes());
  } else {
    resize({&crop, 1}, call.normalization, place, context, call.interpolation);
  }
  return outcome;
}

std::vector<Outcome> load_on_cpu(const Call& call, const Context& context) {
  // Largest first, so that no thread is left alone with a large file at the end.
  std::vector<size_t> order(call.files.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t index) { return call.files[index].size(); });

  const Context one_thread;
  std::vector<Outcome> outcomes(order.size());
  parallel_for(context, std::ssize(order), [&](int64_t task, int /*worker*/) {
    outcomes[order[task]] = load_one(call, order[task], order.size() == 1 ? context : one_thread);
  });
  return outcomes;
}

#if KEEL_WITH_CUDA
// No two batches are of one size, and a caching allocator would keep a block for each new record.
Context with_few_sizes(const Context& context) {
  constexpr size_t kLargestRounded = size_t{256} << 20;
  Context rounded = context;
  if (!context.allocate) return rounded;
  rounded.allocate = [&](size_t bytes) {
    return context.allocate(bytes > kLargestRounded ? bytes : std::bit_ceil(bytes));
  };
  return rounded;
}

// Hands out the images from a few blocks, since an allocation costs as much as a file's decoding.
class ImageArena {
 public:
  explicit ImageArena(const runtime::CallStream& stream) : stream_(stream) {}

  uint8_t* take(int64_t bytes) {
    bytes = round_up(bytes, runtime::kScratchAlignment);
    if (bytes > kBlockBytes / 4) return stream_.allocate<uint8_t>(bytes);
    if (bytes > std::ssize(spare_)) spare_ = {stream_.allocate<uint8_t>(kBlockBytes), kBlockBytes};
    return std::exchange(spare_, spare_.subspan(bytes)).data();
  }

 private:
  static constexpr int64_t kBlockBytes = 16 << 20;

  const runtime::CallStream& stream_;
  std::span<uint8_t> spare_;
};

std::vector<Outcome> load_on_gpu(const Call& call, const Context& context) {
  const Device device = call.options.device;
  const runtime::CallStream stream(device.index, context);
  runtime::require_no_capture("decode_resized", stream);
  ImageArena arena(stream);
  // A file with a bad header has no image, so any pixel stands in until its place is cleared.
  const Crop stand_in = crop_of(arena.take(3), {3, 1, 1}, {0, 0, 1, 1}, /*flip=*/false, device);
  std::vector<Crop> crops(call.files.size(), stand_in);
  const auto allocate = [&](size_t index, const Shape& shape, const Box& box) {
    uint8_t* pixels = arena.take(shape.bytes());
    crops[index] = crop_of(pixels, shape, box, call.crops[index].flip, device);
    return pixels;
  };
  std::vector<Box> boxes(call.crops.size());
  std::ranges::transform(call.crops, boxes.begin(), &FileCrop::box);
  std::vector<Outcome> outcomes = decode_boxes(call.files, boxes, call.options, allocate, context);

  resize(crops, call.normalization, call.batch, context, call.interpolation);
  for (size_t i = 0; i < outcomes.size(); ++i) {
    if (outcomes[i].error)
      runtime::fill_bytes(call.place_of(i).data, 0, call.place_bytes(), stream);
  }
  return outcomes;
}
#endif

}  // namespace

std::vector<Outcome> decode_resized(std::span<const File> files, std::span<const FileCrop> crops,
                                    const Options& options, const Normalization& normalization,
                                    const TensorView& batch, const Context& context,
                                    Interpolation interpolation) {
  require(crops.size() == files.size(), "{}: each of {} files needs a crop, got {}", kOp,
          files.size(), crops.size());
  require(options.mode == Mode::kRgb && !options.amd,
          "{}: the mode must be RGB, and the device the CPU or an NVIDIA GPU", kOp);
  resizing::check_batch(kOp, batch, std::ssize(files));
  const Argument checked(kOp, "batch", batch);
  checked.is_on(options.device);
  if (files.empty()) return {};
  if (checked.is_empty()) checked.reject("have pixels, got shape {}", checked.sizes());

  const Call call{files, crops, options, normalization, batch, interpolation};
  if (options.device.kind == Device::Kind::kCpu) return load_on_cpu(call, context);
#if KEEL_WITH_CUDA
  return load_on_gpu(call, with_few_sizes(context));
#else
  reject_without_cuda(kOp, options.device);
#endif
}

}  // namespace keel::jpeg
