// The 8-bit codes of queries, keys and values. A tile of them lies in global memory exactly as it
// will in shared memory, so one plain copy fetches it with its steps. A step is what a code of 1
// stands for.
//
// Queries and keys are int8, with a step for each row, which similar keys share. Keys often share a
// large offset, which would use up the 8 bits, so a centre is taken off first, and its product with
// the query is added back to the scores in float32. Values are float8_e4m3, with a step for each
// tile.
#pragma once

#include "attention/cuda/kernels/sequences.cuh"
#include "attention/cuda/kernels/strided.cuh"
#include "attention/sm90/eight_bit_arguments.h"
#include "device/byte_wgmma.cuh"

namespace keel::attention::sm90 {

// Tiny rows are quantized as if they held this, so that the reciprocal of a step is finite.
inline constexpr float kLeastMagnitude = 1e-30F;

// What the largest magnitude becomes. With 127 and 448 themselves, many ratios of 16-bit numbers
// would fall exactly between two codes, where the last bit of a reciprocal decides.
inline constexpr float kTopInteger = 127.31F;
inline constexpr float kTopFloat8 = 447.31F;

template <class Element, int kWidth>
struct KeyCodes {
  SharedBytes<kCodedKeys, kWidth> codes;
  // At each key's `place_among_bytes`. It is negated for a key that keeps its offset.
  float steps[kCodedKeys];
  Element centre[kWidth];  // The same in all the tiles of a sequence.
  bool are_all_centred;
  bool share_a_step;  // Then they are also centred.

  static constexpr int kUsedBytes = sizeof(codes) + sizeof(steps) + sizeof(centre) + 16;

  // The centre in both of a thread's rows.
  KEEL_DEVICE Accumulator<kWidth> spread_centre() const {
    const u32* pairs = reinterpret_cast<const u32*>(centre) + lane_index_here() % 4;
    Fragment<kWidth> both;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) both.pairs[i] = pairs[i / 2 * 4];
    return widen<Element>(both);
  }
};

template <int kWidth>
struct ValueCodes {
  SharedBytes<kWidth + kColumnsOfOnes, kCodedKeys> codes;  // A row for each column of the values.
  float step;

  static constexpr int kUsedBytes = sizeof(codes) + 16;
};

// The tile that starts at `key`. Each packed sequence starts a new tile. Adding its number leaves
// room for that, without a sum over the sequences before it.
template <bool kPacked, u32 kPeriod>
KEEL_DEVICE void* find_codes(const StridedTensor& tiles, const Sequence& sequence, int key_head,
                             int key) {
  const u32 first = kPacked ? u32(sequence.first_key) / kCodedKeys + sequence.number : 0;
  return row_of<u8>(tiles, kPacked ? 0 : sequence.number, key_head,
                    first + Tiles{kCodedKeys, kPeriod}.number_of(key));
}

// The greatest magnitude in one of the thread's two rows, or NaN if the row holds any.
template <int kWidth>
KEEL_DEVICE float largest_in_row(const Accumulator<kWidth>& rows, int row) {
  const auto larger = [](float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  };
  float largest = kLeastMagnitude;
#pragma unroll
  for (int i = 0; i < rows.kSize; ++i) {
    if (rows.which_row(i) == row) largest = larger(largest, fabsf(rows[i]));
  }
  return reduce_lanes<4>(largest, larger);
}

// int8 has no NaN and no infinity, so a row that holds one gets a step of NaN.
KEEL_DEVICE float int8_step(float largest) {
  return largest < kInfinity ? largest * (1 / kTopInteger) : kNaN;
}

// Rounds each row times its factor.
template <int kWidth>
KEEL_DEVICE ByteFragment<kWidth> to_int8(const Accumulator<kWidth>& rows,
                                         const float (&factors)[2]) {
  constexpr float kAnchor = 3 << 22;  // Its last bit is worth 1.
  return to_bytes(rows, [&](int row, float4 four) {
    const auto code = [&](float x) { return __float_as_uint(fmaf(x, factors[row], kAnchor)); };
    return __byte_perm(__byte_perm(code(four.x), code(four.y), 0x40),
                       __byte_perm(code(four.z), code(four.w), 0x40), 0x5410);
  });
}

}  // namespace keel::attention::sm90
