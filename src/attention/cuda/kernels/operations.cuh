// The operations of attention/compiler/graph.h, for rendered programs to call. An int is an `int`
// where its range allows, and then nothing overflows; an `i64` wraps.
#pragma once

#include "device/types.cuh"

namespace keel::attention::cuda::op {

using namespace device;

template <class T>
concept Wraps = kSame<T, i64>;
template <class T>
concept Integer = kSame<T, int> || Wraps<T>;
template <class T>
concept Real = kSame<T, float> || kSame<T, double>;

// clang-format off
template <class T> KEEL_DEVICE T add(T a, T b) { return a + b; }
template <class T> KEEL_DEVICE T sub(T a, T b) { return a - b; }
template <class T> KEEL_DEVICE T mul(T a, T b) { return a * b; }
template <class T> KEEL_DEVICE T neg(T a) { return -a; }
template <Wraps T> KEEL_DEVICE T add(T a, T b) { return T(u64(a) + u64(b)); }
template <Wraps T> KEEL_DEVICE T sub(T a, T b) { return T(u64(a) - u64(b)); }
template <Wraps T> KEEL_DEVICE T mul(T a, T b) { return T(u64(a) * u64(b)); }
template <Wraps T> KEEL_DEVICE T neg(T a) { return T(-u64(a)); }

// Conditions must not depend on whether the compiler fuses a product with a sum, nor may a bias
// differ between the passes.
KEEL_DEVICE float unfused_mul(float a, float b) { return __fmul_rn(a, b); }
KEEL_DEVICE double unfused_mul(double a, double b) { return __dmul_rn(a, b); }

template <Integer T> KEEL_DEVICE T abs(T a) { return a < 0 ? neg(a) : a; }
template <Integer T> KEEL_DEVICE T min(T a, T b) { return a < b ? a : b; }
template <Integer T> KEEL_DEVICE T max(T a, T b) { return a < b ? b : a; }
template <class T> KEEL_DEVICE T select(bool condition, T a, T b) { return condition ? a : b; }

template <class T> KEEL_DEVICE bool less(T a, T b) { return a < b; }
template <class T> KEEL_DEVICE bool less_equal(T a, T b) { return a <= b; }
template <class T> KEEL_DEVICE bool equal(T a, T b) { return a == b; }
template <class T> KEEL_DEVICE bool not_equal(T a, T b) { return a != b; }

KEEL_DEVICE bool bit_not(bool a) { return !a; }
template <Integer T> KEEL_DEVICE T bit_not(T a) { return ~a; }
KEEL_DEVICE bool bit_and(bool a, bool b) { return a && b; }
KEEL_DEVICE bool bit_or(bool a, bool b) { return a || b; }
template <class T> KEEL_DEVICE T bit_and(T a, T b) { return a & b; }
template <class T> KEEL_DEVICE T bit_or(T a, T b) { return a | b; }
template <class T> KEEL_DEVICE T bit_xor(T a, T b) { return a ^ b; }

#define KEEL_FROM_LIBM(name)                             \
  KEEL_DEVICE float name(float x) { return name##f(x); } \
  KEEL_DEVICE double name(double x) { return ::name(x); }
KEEL_FROM_LIBM(floor) KEEL_FROM_LIBM(ceil) KEEL_FROM_LIBM(trunc) KEEL_FROM_LIBM(sqrt)
KEEL_FROM_LIBM(exp) KEEL_FROM_LIBM(exp2) KEEL_FROM_LIBM(expm1)
KEEL_FROM_LIBM(log) KEEL_FROM_LIBM(log2) KEEL_FROM_LIBM(log1p)
KEEL_FROM_LIBM(sin) KEEL_FROM_LIBM(cos) KEEL_FROM_LIBM(tan)
KEEL_FROM_LIBM(asin) KEEL_FROM_LIBM(acos) KEEL_FROM_LIBM(atan)
KEEL_FROM_LIBM(sinh) KEEL_FROM_LIBM(cosh) KEEL_FROM_LIBM(tanh)
KEEL_FROM_LIBM(erf) KEEL_FROM_LIBM(erfc)
#undef KEEL_FROM_LIBM

KEEL_DEVICE float abs(float x) { return fabsf(x); }
KEEL_DEVICE float fmod(float a, float b) { return fmodf(a, b); }
KEEL_DEVICE float pow(float a, float b) { return powf(a, b); }
KEEL_DEVICE float atan2(float a, float b) { return atan2f(a, b); }
KEEL_DEVICE float round(float x) { return rintf(x); }

KEEL_DEVICE double abs(double x) { return ::fabs(x); }
KEEL_DEVICE double fmod(double a, double b) { return ::fmod(a, b); }
KEEL_DEVICE double pow(double a, double b) { return ::pow(a, b); }
KEEL_DEVICE double atan2(double a, double b) { return ::atan2(a, b); }
KEEL_DEVICE double round(double x) { return ::rint(x); }

template <Real T> KEEL_DEVICE T div(T a, T b) { return a / b; }
// clang-format on

KEEL_DEVICE float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

KEEL_DEVICE float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// No instruction propagates NaN for doubles.
KEEL_DEVICE double min(double a, double b) { return a != a || a < b ? a : b; }
KEEL_DEVICE double max(double a, double b) { return a != a || a > b ? a : b; }

// The hardware gives the least i64 for NaN.
KEEL_DEVICE i64 truncate(float x) { return x == x ? __float2ll_rz(x) : 0; }
KEEL_DEVICE i64 truncate(double x) { return x == x ? __double2ll_rz(x) : 0; }

KEEL_DEVICE float round_to_float16(float x) { return float(round_to<Float16>(x)); }
KEEL_DEVICE float round_to_bfloat16(float x) { return float(round_to<BFloat16>(x)); }

template <Integer T>
KEEL_DEVICE T shift_left(T a, T count) {
  return count >= 0 && count < T{8 * sizeof(T)} ? T(u64(a) << count) : 0;
}

template <Integer T>
KEEL_DEVICE T shift_right(T a, T count) {
  constexpr T kLast = 8 * sizeof(T) - 1;
  return a >> (count >= 0 && count < kLast ? count : kLast);
}

template <Integer T>
KEEL_DEVICE T floor_div(T a, T b) {
  if (b == 0) return 0;
  if (b == -1) return neg(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <Integer T>
KEEL_DEVICE T mod(T a, T b) {
  if (b == 0 || b == -1) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <Real T>
KEEL_DEVICE T mod(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Dividing first would round 1 // 0.1 up to 10, so the remainder is taken off before.
template <Real T>
KEEL_DEVICE T floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T quotient = round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  return quotient == 0 ? ::copysign(T{0}, a / b) : quotient;
}

template <Integer T>
KEEL_DEVICE T pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 != 0 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2 != 0) result *= square;
  }
  return T(result);
}

// For floats that depend on the score, which are inexact already and are needed for every pair.
// The exact forms of these branch to long subroutines. These are within 2 ulps, or 4e-7 for the
// circular functions below 2^30.
namespace quick {

KEEL_DEVICE float div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

KEEL_DEVICE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

KEEL_DEVICE float half_turns(float radians) {
  const double turns = radians * 0.15915494309189535;
  return 2 * float(turns - ::rint(turns));
}

KEEL_DEVICE float sin(float x) { return sinpif(half_turns(x)); }
KEEL_DEVICE float cos(float x) { return cospif(half_turns(x)); }

}  // namespace quick

// The compiler can share this load between two users, but cannot narrow it for each.
template <int kBytes>
KEEL_DEVICE u64 load_whole(const void* from) {
  u64 bits;
  asm("ld.global.nc.u%2 %0, [%1];" : "=l"(bits) : "l"(from), "n"(8 * kBytes));
  return bits;
}

// A captured tensor, from its words in ProgramArguments.
template <class Stored, int kRank>
struct Capture {
  const i64* words;

  KEEL_DEVICE i64 size(int dim) const { return words[1 + dim]; }

  template <class... Index>
  KEEL_DEVICE Stored load(Index... indices) const {
    return *address(indices...);
  }

  // Whether the keys before `end` lie side by side in each row, two in each aligned word.
  KEEL_DEVICE bool has_plain_rows(int end) const {
    i64 offsets = words[0] / i64{sizeof(Stored)};
#pragma unroll
    for (int dim = 0; dim < kRank - 1; ++dim) offsets |= words[1 + kRank + dim];
    return offsets % 2 == 0 && words[2 * kRank] == 1 && end <= size(kRank - 1);
  }

  // The last index is the pair's key. A thread has neighbouring keys, which then share one load.
  template <class Pair, class... Index>
  KEEL_DEVICE Stored load_by_key(const Pair& at, Index... row) const {
    if constexpr (requires { at.first_key; } && sizeof(Stored) <= 4) {
      const Stored* even = address(row...) + at.first_key + at.column / 2 * 2;
      const u64 two = load_whole<2 * sizeof(Stored)>(even);
      struct Elements {
        Stored at[sizeof(u64) / sizeof(Stored)];
      };
      return __builtin_bit_cast(Elements, two).at[at.column % 2];
    } else {
      return load(row..., u32(at.key));
    }
  }

  template <class... Index>
  KEEL_DEVICE Stored* address(Index... indices) const {
    auto* element = reinterpret_cast<Stored*>(words[0]);
    __builtin_assume(__isGlobal(element));
    int dim = 0;
    ((element += inside(indices, size(dim)) * words[1 + kRank + dim], ++dim), ...);
    return element;
  }

 private:
  KEEL_DEVICE static i64 inside(i64 index, i64 size) {
    return index < 0 ? max(index + size, i64{0}) : min(index, size - 1);
  }

  // Most indices are known to be small and not negative, and then one instruction is enough.
  template <class Index>
    requires kSame<Index, u32>
  KEEL_DEVICE static u32 inside(Index index, i64 size) {
    return ::min(index, u32(min(size - 1, i64{0x7fffffff})));
  }
};

}  // namespace keel::attention::cuda::op
