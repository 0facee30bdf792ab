// Float formats for kernels, and access to shared memory.
#pragma once

#include "device/basics.cuh"

namespace keel::device {

inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000U);
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

// The two 16-bit float formats. `pack` rounds to nearest and puts `low` at the lower address.
struct Float16 {
  u16 bits;

  KEEL_DEVICE static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  KEEL_DEVICE explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  u16 bits;

  KEEL_DEVICE static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  KEEL_DEVICE explicit operator float() const { return __uint_as_float(u32{bits} << 16); }
};

// To nearest. Unlike `pack`, it also serves the cards before Ampere.
template <class Element>
KEEL_DEVICE Element round_to(float value) {
  if constexpr (kSame<Element, float>) {
    return value;
  } else if constexpr (kLevel >= 80) {
    return {static_cast<u16>(Element::pack(value, 0))};
  } else if constexpr (kSame<Element, Float16>) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return {bits};
  } else {
    const u32 wide = __float_as_uint(value);
    return {static_cast<u16>(isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
}

KEEL_DEVICE float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// One instruction, good to 2 ulps. Results below 2^-126 become zero.
KEEL_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

KEEL_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory, as one struct.
template <class Storage>
KEEL_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

}  // namespace keel::device
