// A block for each row finds its largest magnitude, and scales and rounds it to FP8.
#pragma once

#include "device/float8.cuh"
#include "device/grid.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

using namespace device;

// With `kAligned`, rows are contiguous and made of whole, aligned chunks. With `kGated`, a row of
// the input is a gate and then as many values, and stands for silu(gate) * values.
template <class Input, class Quantized, bool kAligned, bool kGated>
struct Quantize {
  static constexpr int kChunk = 8;
  // Chunks that a thread holds between the two sweeps. Only longer rows are read twice. Other cards
  // than Hopper would spill four that are wide or strided.
  static constexpr int kHeld =
      (kLevel == 90 && !kGated) || (kAligned && sizeof(Input) == 2) ? 4 : 2;

  struct alignas(16) Chunk {
    Input elements[kChunk];
  };

  KEEL_DEVICE static Chunk load_half(const QuantizeArguments& arguments, int half, int column) {
    const Matrix& input = arguments.input;
    const int source = arguments.sources == nullptr ? blockIdx.x : arguments.sources[blockIdx.x];
    const Input* row = static_cast<const Input*>(input.data) + source * input.row_stride +
                       half * arguments.columns * input.column_stride;
    if constexpr (kAligned) {
      struct Words {
        uint4 words[sizeof(Chunk) / 16];
      } bits = {};
      if (column < arguments.columns) bits = *reinterpret_cast<const Words*>(row + column);
      return __builtin_bit_cast(Chunk, bits);
    }
    Chunk chunk{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (column + i < arguments.columns)
        chunk.elements[i] = row[(column + i) * input.column_stride];
    }
    return chunk;
  }

  // It rounds twice, as torch's two operators do.
  KEEL_DEVICE static Chunk load(const QuantizeArguments& arguments, int column) {
    Chunk chunk = load_half(arguments, 0, column);
    if constexpr (kGated) {
      const Chunk values = load_half(arguments, 1, column);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float gate = float(chunk.elements[i]);
        const Input silu = round_to<Input>(__fdividef(gate, 1 + __expf(-gate)));
        chunk.elements[i] = round_to<Input>(float(silu) * float(values.elements[i]));
      }
    }
    return chunk;
  }

  // Magnitudes order like their bits, with NaN above infinity.
  KEEL_DEVICE static u32 raised(u32 peak, const Chunk& chunk) {
#pragma unroll
    for (const Input x : chunk.elements) peak = max(peak, __float_as_uint(float(x)) & 0x7fffffff);
    return peak;
  }

  KEEL_DEVICE static float block_peak(u32 peak) {
    __shared__ u32 peaks[kWarpSize];
    peak = __reduce_max_sync(kAllLanes, peak);
    if (lane_index() == 0) peaks[threadIdx.x / kWarpSize] = peak;
    __syncthreads();
    peak = lane_index() < blockDim.x / kWarpSize ? peaks[lane_index()] : 0;
    return __uint_as_float(__reduce_max_sync(kAllLanes, peak));
  }

  KEEL_DEVICE static void store(const QuantizeArguments& arguments, int column, const Chunk& chunk,
                                float factor) {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      bytes |= u64{Quantized::pack(float(chunk.elements[i]) * factor,
                                   float(chunk.elements[i + 1]) * factor)}
               << 8 * i;
    }
    u8* to = arguments.quantized + i64{blockIdx.x} * arguments.columns + column;
    if constexpr (kAligned) {
      if (column < arguments.columns) *reinterpret_cast<u64*>(to) = bytes;
    } else {
      for (int i = 0; i < kChunk && column + i < arguments.columns; ++i) to[i] = u8(bytes >> 8 * i);
    }
  }

  KEEL_DEVICE static void run(const QuantizeArguments& arguments) {
    admit_next_kernel();
    await_previous_kernel();
    const int first = threadIdx.x * kChunk;
    const int stride = blockDim.x * kChunk;

    Chunk held[kHeld];
    u32 peak = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = load(arguments, first + i * stride);
#pragma unroll
    for (const Chunk& chunk : held) peak = raised(peak, chunk);
#pragma unroll 1
    for (int column = first + kHeld * stride; column < arguments.columns; column += stride) {
      peak = raised(peak, load(arguments, column));
    }

    constexpr float kLeastScale = 0x1p-126F;
    const float exact = block_peak(peak) / Quantized::kLargest;
    const float scale = exact < kLeastScale ? kLeastScale : exact;
    const float factor = 1 / scale;
    if (threadIdx.x == 0) arguments.scale[blockIdx.x] = scale;

#pragma unroll
    for (int i = 0; i < kHeld; ++i) store(arguments, first + i * stride, held[i], factor);
#pragma unroll 1
    for (int column = first + kHeld * stride; column < arguments.columns; column += stride) {
      store(arguments, column, load(arguments, column), factor);
    }
  }
};

}  // namespace keel::sparse::cuda
