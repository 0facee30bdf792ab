#include "rnn/cuda/source.h"

#include <array>

#include "jit/spelling.h"

namespace keel::rnn::cuda {
namespace {

constexpr const char* kBackend = "rnn/cuda";

std::string device_strip(const StripVariant& variant) {
  return fmt::format("cuda::Strip<{}, {}, {}>", jit::device_type(variant.dtype), variant.width,
                     variant.aligned);
}

jit::Source stepwise_source(std::string_view name, const std::string& function, Pass pass,
                            const runtime::DeviceInfo& device) {
  return jit::kernel_source(name, kBackend, "stepwise", "kThreads",
                            fmt::format("StepwiseArguments<{}>", device_tensors(pass)), function,
                            device);
}

}  // namespace

std::string_view device_cell(Cell cell) {
  constexpr std::array kNames{"cuda::Lstm", "cuda::Gru", "cuda::Tanh", "cuda::Relu"};
  return kNames.at(static_cast<size_t>(cell));
}

std::string_view device_tensors(Pass pass) {
  return pass == Pass::kForward ? "cuda::ForwardTensors" : "cuda::BackwardTensors";
}

std::string device_pass(const StripVariant& variant) {
  return fmt::format("cuda::{}<{}, {}, {}>",
                     variant.pass == Pass::kForward ? "Forward" : "Backward",
                     device_cell(variant.cell), device_strip(variant), variant.projects);
}

jit::Source cells_source(const StripVariant& variant, const runtime::DeviceInfo& device) {
  return stepwise_source("keel_rnn_cells", fmt::format("run_cells<{}>", device_pass(variant)),
                         variant.pass, device);
}

jit::Source outputs_source(const StripVariant& variant, const runtime::DeviceInfo& device) {
  return stepwise_source("keel_rnn_outputs", fmt::format("run_outputs<{}>", device_strip(variant)),
                         variant.pass, device);
}

jit::Source columns_source(const SumVariant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source(
      "keel_rnn_columns", kBackend, "support", "kThreads", "ColumnArguments",
      fmt::format("sum_columns<{}, {}>", jit::device_type(variant.dtype), variant.aligned), device);
}

jit::Source biases_source(const SumVariant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_rnn_bias_parts", kBackend, "support", "kThreads", "BiasArguments",
                            fmt::format("finish_biases<{}, {}>", device_cell(variant.cell),
                                        jit::device_type(variant.dtype)),
                            device);
}

jit::Source tables_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_rnn_tables", kBackend, "support", "kThreads", "TableArguments",
                            "write_tables", device);
}

}  // namespace keel::rnn::cuda
