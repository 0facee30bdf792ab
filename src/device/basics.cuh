// What every kernel needs. NVRTC has no standard headers, so the integer types are spelled out.
#pragma once

#define KEEL_DEVICE __device__ __forceinline__

namespace keel::device {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

inline constexpr int kWarpSize = 32;
inline constexpr u32 kAllLanes = 0xffffffffU;

}  // namespace keel::device
