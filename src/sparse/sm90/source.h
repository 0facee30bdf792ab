// The translation unit that NVRTC compiles for a linear kernel.
#pragma once

#include <array>
#include <bit>
#include <tuple>

#include "jit/compile.h"
#include "keel/tensor.h"
#include "runtime/device_info.h"
#include "sparse/sm90/arguments.h"

namespace keel::sparse::sm90 {

struct LinearVariant {
  DType weight = DType::kFloat8E4M3;
  DType input = DType::kFloat8E4M3;
  DType output = DType::kBFloat16;
  Tiling tiling{};
  bool accurate = false;
  bool tma_store = false;

  auto key() const {
    return std::tuple(weight, input, output, std::bit_cast<std::array<int, 6>>(tiling), accurate,
                      tma_store);
  }
  bool operator<(const LinearVariant& other) const { return key() < other.key(); }
};

jit::Source linear_source(const LinearVariant& variant, const runtime::DeviceInfo& device);

}  // namespace keel::sparse::sm90
