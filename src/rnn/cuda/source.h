// The CUDA source of the stepwise loop and of the small kernels.
#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <variant>

#include "jit/compile.h"
#include "rnn/cuda/cost.h"

namespace keel::rnn::cuda {

// What the code of a strip is compiled for.
struct StripVariant {
  Pass pass = Pass::kForward;
  Cell cell = Cell::kLstm;
  DType dtype = DType::kFloat32;
  bool projects = false;
  int width = 4;
  bool aligned = true;

  auto operator<=>(const StripVariant&) const = default;
};

// Types of kernels/, as any namespace in keel::rnn names them.
std::string_view device_cell(Cell cell);
std::string_view device_tensors(Pass pass);
std::string device_pass(const StripVariant& variant);

jit::Source cells_source(const StripVariant& variant, const runtime::DeviceInfo& device);
jit::Source outputs_source(const StripVariant& variant, const runtime::DeviceInfo& device);

struct SumVariant {
  Cell cell = Cell::kLstm;
  DType dtype = DType::kFloat32;
  bool aligned = true;

  auto operator<=>(const SumVariant&) const = default;
};

jit::Source columns_source(const SumVariant& variant, const runtime::DeviceInfo& device);
jit::Source biases_source(const SumVariant& variant, const runtime::DeviceInfo& device);
jit::Source tables_source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

}  // namespace keel::rnn::cuda
