// A row of the batch is made in three steps. Source rows are blended into one line of pixels, each
// four floats, so that blending along the line takes one vector operation for a tap and needs no
// gather. Then the channels are parted again, normalised and rounded.
#include "jpeg/resizing/cpu/backend.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/arithmetic.h"
#include "base/cpu/buffer.h"
#include "base/cpu/targets.h"
#include "base/cpu/work.h"
#include "base/parallel.h"
#include "jpeg/resizing/cpu/filter.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jpeg/resizing/cpu/backend.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "base/cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::jpeg::resizing::cpu::HWY_NAMESPACE {
namespace {

using namespace keel::HWY_NAMESPACE;

constexpr int64_t kPixelFloats = 4;

// As many pixels as `Tag` has lanes.
template <class Tag>
HWY_INLINE void blend_down(const Region& region, const uint8_t* source,
                           std::span<const float> weights, float* pixels) {
  const Tag tag;
  auto red = hn::Zero(tag);
  auto green = red;
  auto blue = red;
  for (size_t tap = 0; tap < weights.size(); ++tap) {
    const uint8_t* row = source + static_cast<int64_t>(tap) * region.row_stride;
    const auto weight = hn::Set(tag, weights[tap]);
    red = hn::MulAdd(weight, load_bytes(tag, row), red);
    green = hn::MulAdd(weight, load_bytes(tag, row + region.plane_stride), green);
    blue = hn::MulAdd(weight, load_bytes(tag, row + 2 * region.plane_stride), blue);
  }
  hn::StoreInterleaved4(red, green, blue, hn::Zero(tag), tag, pixels);
}

void blend_rows(const Region& region, int first, std::span<const float> weights, float* line) {
  const uint8_t* source = region.corner + first * region.row_stride;
  const int64_t width = region.width;
  if (width < kLanes) {
    for (int64_t x = 0; x < width; ++x) {
      blend_down<hn::CappedTag<float, 1>>(region, source + x, weights, line + x * kPixelFloats);
    }
    return;
  }
  for (int64_t start = 0; start < width; start += kLanes) {
    const int64_t x = std::min(start, width - kLanes);  // The last vector overlaps its neighbour.
    blend_down<FloatTag>(region, source + x, weights, line + x * kPixelFloats);
  }
}

void blend_columns(const float* line, const Filter& filter, int width, bool flip, float* pixels) {
  const hn::CappedTag<float, kPixelFloats> tag;
  for (int x = 0; x < width; ++x) {
    float* target = pixels + (flip ? width - 1 - x : x) * kPixelFloats;
    for (size_t lane = 0; lane < kPixelFloats; lane += hn::Lanes(tag)) {
      const float* source = line + filter.first(x) * kPixelFloats + lane;
      auto sum = hn::Zero(tag);
      for (const float weight : filter.weights(x)) {
        sum = hn::MulAdd(hn::Set(tag, weight), hn::Load(tag, source), sum);
        source += kPixelFloats;
      }
      hn::Store(sum, tag, target + lane);
    }
  }
}

// The cubic filter overshoots at edges.
void clamp_to_bytes(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats clamped = hn::Min(hn::Max(hn::Load(kFloats, values + i), splat(0)), splat(255));
    hn::Store(clamped, kFloats, values + i);
  }
}

template <class T>
HWY_INLINE void store_rounded(Floats values, T* target) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    const hn::Rebind<uint8_t, FloatTag> tag;
    hn::StoreU(hn::DemoteTo(tag, hn::NearestInt(values)), tag, target);
  } else {
    store(values, target);
  }
}

// `pixels` is padded to whole vectors. `row` is the red one.
template <class T>
void write_row(const float* pixels, const Arguments& arguments, T* row, int64_t plane_stride) {
  const int64_t width = arguments.width;
  for (int64_t x = 0; x < width; x += kLanes) {
    const auto write = [&](int channel, Floats values) HWY_ATTR {
      T* target = row + channel * plane_stride + x;
      values = hn::MulAdd(values, splat(arguments.scale[channel]), splat(arguments.shift[channel]));
      if (x + kLanes <= width) {
        store_rounded(values, target);
      } else {
        std::array<T, kLanes> tail{};
        store_rounded(values, tail.data());
        std::copy_n(tail.begin(), width - x, target);
      }
    };
    Floats red;
    Floats green;
    Floats blue;
    Floats unused;
    hn::LoadInterleaved4(kFloats, pixels + x * kPixelFloats, red, green, blue, unused);
    write(0, red);
    write(1, green);
    write(2, blue);
  }
}

template <class T>
void interleave(const T* planes, int64_t width, T* row) {
  for (int64_t x = 0; x < width; ++x) {
    for (int channel = 0; channel < kChannels; ++channel) {
      row[x * kChannels + channel] = planes[channel * width + x];
    }
  }
}

template <class T>
void resize_rows(const Arguments& arguments, Format format, int64_t image, int top, int count) {
  const Region& region = arguments.regions[image];
  const auto width = static_cast<int>(arguments.width);
  const int64_t plane = int64_t{arguments.height} * width;
  T* const place = static_cast<T*>(arguments.batch) + image * kChannels * plane;
  const Filter down({region.height, arguments.height, format.is_cubic}, top, count);
  const Filter across({region.width, arguments.width, format.is_cubic}, 0, width);
  const Buffer<float> line(region.width * kPixelFloats);
  const int64_t floats = round_up(width, kLanes) * kPixelFloats;
  Buffer<float> pixels(floats);
  pixels.fill(0);
  const Buffer<T> planes(arguments.has_channels_last ? kChannels * width : 0);
  for (int y = 0; y < count; ++y) {
    blend_rows(region, down.first(y), down.weights(y), line.data());
    blend_columns(line.data(), across, width, region.flip, pixels.data());
    if (format.is_cubic) clamp_to_bytes(pixels.data(), floats);
    const int64_t first_pixel = int64_t{top + y} * width;
    if (arguments.has_channels_last) {
      write_row(pixels.data(), arguments, planes.data(), width);
      interleave(planes.data(), width, place + kChannels * first_pixel);
    } else {
      write_row(pixels.data(), arguments, place + first_pixel, plane);
    }
  }
}

}  // namespace

void resize_band(const Arguments& arguments, Format format, int64_t image, int top, int count) {
  const auto run = [&]<class T>(T /*type*/) {
    resize_rows<T>(arguments, format, image, top, count);
  };
  if (format.dtype == DType::kUInt8) {
    run(uint8_t{});
  } else {
    with_float_type(format.dtype, run);
  }
}

}  // namespace keel::jpeg::resizing::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::jpeg::resizing::cpu {

HWY_EXPORT(resize_band);

void resize(const Arguments& arguments, int64_t images, Format format, const Context& context) {
  // Each band works out the filter across again, so images are cut up only to feed the threads.
  constexpr int64_t kTasksPerThread = 4;
  const int64_t height = arguments.height;
  const int64_t tasks = context.threads <= 1 ? 1 : kTasksPerThread * context.threads;
  const int64_t rows = ceil_div(height, ceil_div(tasks, images));
  const int64_t bands = ceil_div(height, rows);
  const auto run = HWY_DYNAMIC_DISPATCH(resize_band);
  parallel_for(context, images * bands, [&](int64_t task, int /*worker*/) {
    const Range band = part_of(height, rows, task % bands);
    run(arguments, format, task / bands, static_cast<int>(band.first),
        static_cast<int>(band.count));
  });
}

}  // namespace keel::jpeg::resizing::cpu
#endif
