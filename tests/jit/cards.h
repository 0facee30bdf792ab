// Real cards, as planners and kernel sources see them.
#pragma once

#include <array>

#include "runtime/device_info.h"

namespace keel::cards {

inline const runtime::DeviceInfo kT4{"T4", 7, 5, 40, 64 * 1024, 4 << 20};  // Too old for most.
inline const runtime::DeviceInfo kA100{"A100", 8, 0, 108, 163 * 1024, 40 << 20};
inline const runtime::DeviceInfo kRtx3090{"RTX 3090", 8, 6, 82, 99 * 1024, 6 << 20};
inline const runtime::DeviceInfo kRtx4090{"RTX 4090", 8, 9, 128, 99 * 1024, 72 << 20};
inline const runtime::DeviceInfo kH100{"H100", 9, 0, 132, 227 * 1024, 50 << 20};
inline const runtime::DeviceInfo kH100Slice{"H100 MIG 1g", 9, 0, 16, 227 * 1024, 6 << 20};
inline const runtime::DeviceInfo kB200{"B200", 10, 0, 148, 227 * 1024, 126 << 20};
inline const runtime::DeviceInfo kRtx5090{"RTX 5090", 12, 0, 170, 99 * 1024, 96 << 20};

inline const std::array kBesidesHopper{kA100, kRtx4090, kB200, kRtx5090};

}  // namespace keel::cards
