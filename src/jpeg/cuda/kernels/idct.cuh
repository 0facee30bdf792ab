// libjpeg-turbo's accurate integer inverse DCT, the factorisation of Loeffler, Ligtenberg and
// Moschytz in 13-bit fixed point. Its x86 vector code holds some terms in 16 bits. No real picture
// overflows them, but a file can, so they wrap and saturate here just as they do there.
#pragma once

#include "device/arithmetic.cuh"

namespace keel::jpeg::cuda {

using namespace device;

inline constexpr int kConstantBits = 13;
inline constexpr int kExtraBits = 2;  // Kept between the two passes.

KEEL_DEVICE constexpr u32 fixed(double value) {
  // NOLINTNEXTLINE(*-incorrect-roundings): not negative.
  return static_cast<u32>(value * (1 << kConstantBits) + 0.5);
}

// Transforms eight values that lie `kStride` apart, and drops `kShift` bits. Sums are unsigned, so
// that they may wrap.
template <int kStride, int kShift>
KEEL_DEVICE void inverse_dct_line(int* line) {
  const auto in = [&](int index) { return static_cast<u32>(line[index * kStride]); };
  const auto wrapped = [](u32 sum) { return static_cast<u32>(static_cast<short>(sum)); };

  constexpr u32 kRounding = 1U << (kShift - 1);
  const u32 sum = (wrapped(in(0) + in(4)) << kConstantBits) + kRounding;
  const u32 difference = (wrapped(in(0) - in(4)) << kConstantBits) + kRounding;
  const u32 turn = (in(2) + in(6)) * fixed(0.541196100);
  const u32 outer = turn + in(2) * fixed(0.765366865);
  const u32 inner = turn - in(6) * fixed(1.847759065);
  const u32 even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};

  const u32 sum37 = wrapped(in(3) + in(7));
  const u32 sum15 = wrapped(in(1) + in(5));
  const u32 common = (sum37 + sum15) * fixed(1.175875602);
  const u32 term37 = common - sum37 * fixed(1.961570560);
  const u32 term15 = common - sum15 * fixed(0.390180644);
  const u32 term17 = (in(1) + in(7)) * -fixed(0.899976223);
  const u32 term35 = (in(3) + in(5)) * -fixed(2.562915447);
  const u32 odd[4] = {
      in(1) * fixed(1.501321110) + term17 + term15, in(3) * fixed(3.072711026) + term35 + term37,
      in(5) * fixed(2.053119869) + term35 + term15, in(7) * fixed(0.298631336) + term17 + term37};

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    line[i * kStride] = static_cast<int>(even[i] + odd[i]) >> kShift;
    line[(7 - i) * kStride] = static_cast<int>(even[i] - odd[i]) >> kShift;
  }
}

// From dequantised coefficients to samples. `is_one_row` says that only the first row was coded,
// where libjpeg-turbo's first pass is a shift that wraps.
KEEL_DEVICE void inverse_dct(int (&block)[64], bool is_one_row) {
  const int lost_bits = is_one_row ? 16 + kExtraBits : 16;
#pragma unroll
  for (int column = 0; column < 8; ++column) {
    block[column] = block[column] << lost_bits >> lost_bits;
    inverse_dct_line<8, kConstantBits - kExtraBits>(block + column);
  }
#pragma unroll
  for (int& value : block) value = clamp(value, -32768, 32767);
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    inverse_dct_line<1, kConstantBits + kExtraBits + 3>(block + 8 * row);
  }
#pragma unroll
  for (int& value : block) value = clamp(value + 128, 0, 255);
}

}  // namespace keel::jpeg::cuda
