// A block makes a run of each row in a band, a thread for each pixel. It walks the source columns
// under the run a chunk at a time: all threads blend the chunk's rows into one line in shared
// memory, with coalesced reads, and then each adds the taps of its pixel that lie in the chunk. So
// at any scale a source pixel is read about twice, and shared memory has a fixed size.
#pragma once

#include "device/arithmetic.cuh"
#include "device/types.cuh"
#include "jpeg/resizing/arguments.h"
#include "jpeg/resizing/axis.h"

namespace keel::jpeg::resizing::cuda {

using namespace device;

// 16 kB, which lets eight blocks share a multiprocessor.
inline constexpr int kChunkColumns = 1024;

// Weighted sums. The weights' own sum rides along, so one division normalises both axes.
struct alignas(16) Blend {
  float red;
  float green;
  float blue;
  float weight;

  KEEL_DEVICE void add(float share, const Blend& other) {
    red += share * other.red;
    green += share * other.green;
    blue += share * other.blue;
    weight += share * other.weight;
  }
};

KEEL_DEVICE Blend blend_rows(const Region& region, const Taps& rows, int column) {
  const u8* source = region.corner + rows.first * region.row_stride + column;
  const auto read = [&](int channel) {
    return static_cast<float>(__ldg(source + channel * region.plane_stride));
  };
  Blend sum{};
#pragma unroll 4
  for (int row = rows.first; row < rows.end; ++row, source += region.row_stride) {
    sum.add(rows.weight(row), {read(0), read(1), read(2), 1});
  }
  return sum;
}

template <class T>
KEEL_DEVICE T rounded(float value) {
  if constexpr (kSame<T, u8>) {
    return static_cast<u8>(clamp(__float2int_rn(value), 0, 255));
  } else {
    return round_to<T>(value);
  }
}

template <class T, bool kIsCubic>
KEEL_DEVICE void store(const Arguments& arguments, const Blend& sum, T* target) {
  const i64 channel_stride =
      arguments.has_channels_last ? 1 : i64{arguments.height} * arguments.width;
  const float inverse = 1 / sum.weight;
  const auto write = [&](int channel, float value) {
    value *= inverse;
    if constexpr (kIsCubic) value = fminf(fmaxf(value, 0), 255);  // It overshoots at edges.
    target[channel * channel_stride] =
        rounded<T>(value * arguments.scale[channel] + arguments.shift[channel]);
  };
  write(0, sum.red);
  write(1, sum.green);
  write(2, sum.blue);
}

template <class T, bool kIsCubic>
KEEL_DEVICE void resize(const Arguments& arguments) {
  __shared__ Blend line[kChunkColumns];

  const unsigned runs = ceil_div(arguments.width, kBlockThreads);
  const unsigned bands = ceil_div(arguments.height, arguments.band_rows);
  const unsigned image = blockIdx.x / runs / bands;
  const unsigned first_y = blockIdx.x / runs % bands * arguments.band_rows;
  const unsigned end_y = min(first_y + arguments.band_rows, arguments.height);
  const unsigned first_x = blockIdx.x % runs * kBlockThreads;
  const unsigned last_x = min(first_x + kBlockThreads, arguments.width) - 1;
  const unsigned x = min(first_x + threadIdx.x, last_x);

  const Region region = arguments.regions[image];
  const Axis across{region.width, arguments.width, kIsCubic};
  const Taps columns = across.taps(x);
  const int run_first = across.taps(first_x).first;
  const int run_end = across.taps(last_x).end;

  const unsigned pixel_stride = arguments.has_channels_last ? kChannels : 1;
  T* target =
      static_cast<T*>(arguments.batch) +
      i64{image} * kChannels * arguments.height * arguments.width +
      (i64{first_y} * arguments.width + (region.flip ? arguments.width - 1 - x : x)) * pixel_stride;
#pragma unroll 1
  for (unsigned y = first_y; y < end_y; ++y, target += arguments.width * pixel_stride) {
    const Taps rows = Axis{region.height, arguments.height, kIsCubic}.taps(y);
    Blend sum{};
    for (int start = run_first; start < run_end; start += kChunkColumns) {
      const int end = min(start + kChunkColumns, run_end);
      for (int column = start + static_cast<int>(threadIdx.x); column < end;
           column += kBlockThreads) {
        line[column - start] = blend_rows(region, rows, column);
      }
      __syncthreads();
      for (int column = max(columns.first, start); column < min(columns.end, end); ++column) {
        sum.add(columns.weight(column), line[column - start]);
      }
      __syncthreads();
    }
    if (first_x + threadIdx.x <= last_x) store<T, kIsCubic>(arguments, sum, target);
  }
}

}  // namespace keel::jpeg::resizing::cuda
