// The translation units that NVRTC compiles. Each has one kernel, named like the unit.
#pragma once

#include <array>
#include <bit>
#include <tuple>

#include "jit/compile.h"
#include "keel/tensor.h"
#include "sparse/sm80/plan.h"

namespace keel::sparse::sm80 {

struct LinearVariant {
  DType weight = DType::kFloat8E4M3;
  DType input = DType::kFloat8E4M3;
  Design design;

  auto key() const {
    return std::tuple(weight, input, design.method,
                      std::bit_cast<std::array<int, 6>>(design.tiling));
  }
  bool operator<(const LinearVariant& other) const { return key() < other.key(); }
};

jit::Source linear_source(const LinearVariant& variant, const runtime::DeviceInfo& device);

jit::Source widening_source(DType input, const runtime::DeviceInfo& device);

}  // namespace keel::sparse::sm80
