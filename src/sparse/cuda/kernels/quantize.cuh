// A block for each row finds its largest magnitude, and scales and rounds it to FP8.
#pragma once

#include "device/arithmetic.cuh"
#include "device/float8.cuh"
#include "device/grid.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

using namespace device;

// With `kAligned`, rows are contiguous and made of whole, aligned chunks.
template <class Input, class Quantized, bool kAligned, RowForm kForm>
struct Quantize {
  static constexpr int kChunk = 8;
  // Chunks that a thread holds between the two sweeps. Only longer rows are read twice. Other cards
  // than Hopper would spill four that are wide or strided.
  static constexpr int kHeld =
      (kLevel == 90 && kForm == RowForm::kWhole) || (kAligned && sizeof(Input) == 2) ? 4 : 2;

  struct alignas(16) Chunk {
    Input elements[kChunk];
  };

  KEEL_DEVICE static Chunk load_half(const QuantizeArguments& arguments, int half, int column) {
    const Matrix& input = arguments.input;
    const int source = arguments.sources == nullptr ? blockIdx.x : arguments.sources[blockIdx.x];
    const Input* row = static_cast<const Input*>(input.data) + source * input.row_stride +
                       half * arguments.input_columns * input.column_stride;
    if constexpr (kAligned) {
      struct Words {
        uint4 words[sizeof(Chunk) / 16];
      } bits = {};
      if (column < arguments.input_columns) bits = *reinterpret_cast<const Words*>(row + column);
      return __builtin_bit_cast(Chunk, bits);
    }
    Chunk chunk{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (column + i < arguments.input_columns)
        chunk.elements[i] = row[(column + i) * input.column_stride];
    }
    return chunk;
  }

  // It rounds twice, as torch's two operators do.
  KEEL_DEVICE static Chunk load_gated(const QuantizeArguments& arguments, int column) {
    Chunk chunk = load_half(arguments, 0, column);
    const Chunk values = load_half(arguments, 1, column);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float gate = float(chunk.elements[i]);
      const Input silu = round_to<Input>(__fdividef(gate, 1 + __expf(-gate)));
      chunk.elements[i] = round_to<Input>(float(silu) * float(values.elements[i]));
    }
    return chunk;
  }

  // The two of `group`'s four elements that a nibble of `meta` names.
  KEEL_DEVICE static void keep_two(const Input* group, u32 nibble, Input* kept) {
    const u32 first = nibble % 4;
    const u32 second = nibble == 0 ? 1 : nibble / 4;
    if constexpr (sizeof(Input) == 2) {
      const auto word = [&](int i) { return group[i].bits | u32{group[i + 1].bits} << 16; };
      const u32 pair = __byte_perm(word(0), word(2), first * 0x22 + second * 0x2200 + 0x1010);
      kept[0].bits = u16(pair), kept[1].bits = u16(pair >> 16);
    } else {
      kept[0] = kept[1] = group[0];
#pragma unroll
      for (u32 i = 1; i < 4; ++i) {
        if (first == i) kept[0] = group[i];
        if (second == i) kept[1] = group[i];
      }
    }
  }

  // A byte of `meta` describes a chunk of the input, which gives half a chunk of the result.
  KEEL_DEVICE static Chunk load_kept(const QuantizeArguments& arguments, int column) {
    const i64 meta_rows = ceil_div(int(gridDim.x), kSlabRows) * kSlabRows;
    Chunk kept;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 2 * column + half * kChunk;
      const i64 place = (first / kStepColumns * meta_rows + blockIdx.x) * kChunkBytes +
                        first % kStepColumns / kChunk;
      const u32 nibbles = first < arguments.input_columns ? arguments.meta[place] : 0;
      const Chunk dense = load_half(arguments, 0, first);
      keep_two(dense.elements, nibbles % 16, kept.elements + 4 * half);
      keep_two(dense.elements + 4, nibbles / 16, kept.elements + 4 * half + 2);
    }
    return kept;
  }

  KEEL_DEVICE static Chunk load(const QuantizeArguments& arguments, int column) {
    if constexpr (kForm == RowForm::kGated) return load_gated(arguments, column);
    if constexpr (kForm == RowForm::kKept) return load_kept(arguments, column);
    return load_half(arguments, 0, column);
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
