// The translation units that NVRTC compiles for every GPU. Each has one kernel, named like the
// unit.
#pragma once

#include <compare>
#include <utility>
#include <variant>

#include "jit/compile.h"
#include "keel/tensor.h"
#include "runtime/device_info.h"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

struct QuantizeVariant {
  DType input = DType::kBFloat16;
  DType quantized = DType::kFloat8E4M3;
  bool aligned = true;
  RowForm form = RowForm::kWhole;

  auto operator<=>(const QuantizeVariant&) const = default;
};

jit::Source quantize_source(const QuantizeVariant& variant, const runtime::DeviceInfo& device);

enum class Packing { kCompress, kDecompress, kCheckWidth, kCopy };

jit::Source packing_source(Packing job, const runtime::DeviceInfo& device);

jit::Source pattern_source(int element_bytes, const runtime::DeviceInfo& device);

jit::Source route_source(std::monostate, const runtime::DeviceInfo& device);

// For the dtypes of the rows and of their weights.
jit::Source mix_source(std::pair<DType, DType> dtypes, const runtime::DeviceInfo& device);

jit::Source groups_source(std::monostate, const runtime::DeviceInfo& device);

}  // namespace keel::sparse::cuda
