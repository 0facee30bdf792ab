// What every kernel needs. NVRTC has no standard headers, so the integer types are spelled out.
#pragma once

#define KEEL_DEVICE __device__ __forceinline__

// The compute capability whose instructions may be used. It is below the card's own under
// TORCHKEEL_BACKEND, so kernels ask this and never __CUDA_ARCH__.
#ifndef KEEL_LEVEL
#define KEEL_LEVEL 90
#endif

namespace keel::device {

inline constexpr int kLevel = KEEL_LEVEL;

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

inline constexpr int kWarpSize = 32;
inline constexpr u32 kAllLanes = 0xffffffffU;

}  // namespace keel::device
