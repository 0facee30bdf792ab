// A sum of floats that comes out the same in any order. Shared by the host and the kernels, so it
// uses no standard header.
//
// Every finite float is a whole multiple of 2^-149, so the sum is one long integer. It is kept in
// digits that have room for their own carries, which lets each be added to atomically.
#pragma once

namespace keel::device {

// Zero when all of its bytes are.
struct ExactSum {
  static constexpr int kDigitBits = 26;  // That leaves room for 2^37 terms.
  static constexpr int kDigits = 11;     // A float reaches up to bit 277.

  // What a finite term adds to two neighbouring digits.
  struct Share {
    unsigned digit;
    long long low;
    long long high;
  };

  static constexpr Share share_of(unsigned float_bits) {
    constexpr unsigned kLeadingOne = 1U << 23;
    const unsigned exponent = float_bits >> 23 & 0xff;
    const long long significand = float_bits % kLeadingOne + (exponent == 0 ? 0 : kLeadingOne);
    const unsigned place = exponent == 0 ? 0 : exponent - 1;
    const long long shifted = significand << place % kDigitBits;
    const long long sign = float_bits >> 31 == 0 ? 1 : -1;
    return {place / kDigitBits, sign * (shifted % (1 << kDigitBits)),
            sign * (shifted >> kDigitBits)};
  }

  constexpr explicit operator float() const {
    double sum = 0;
    for (int i = kDigits - 1; i >= 0; --i) {
      sum = sum * (1 << kDigitBits) + static_cast<double>(digits[i]);
    }
    return non_finite != 0 ? non_finite : static_cast<float>(sum * 0x1p-149);
  }

  long long digits[kDigits];  // NOLINT(modernize-avoid-c-arrays)
  float non_finite;           // The sum of the infinities and NaNs, which has no order either.
};

}  // namespace keel::device
