#include "rnn/sm80/source.h"

#include <array>
#include <string>

#include "jit/spelling.h"

namespace keel::rnn::sm80 {
namespace {

const char* arithmetic_of(Precision precision, const runtime::DeviceInfo& device) {
  const char* ieee = has_fast_float64(device) ? "Doubles" : "Shuffled";
  return std::array{ieee, "Tf32x3", "Tf32"}.at(static_cast<size_t>(precision));
}

std::string arithmetic_of(const Variant& variant, const runtime::DeviceInfo& device) {
  if (variant.dtype == DType::kFloat32) return arithmetic_of(variant.precision, device);
  return fmt::format("Halves<{}>", jit::device_type(variant.dtype));
}

constexpr const char* kBackend = "rnn/sm80";

}  // namespace

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const std::string job = variant.pass == Pass::kForward ? "forward" : "backward";
  const std::string type = variant.pass == Pass::kForward ? "Forward" : "Backward";
  return jit::kernel_source(
      "keel_rnn_" + job, kBackend, job, "kThreads, 1", type + "Arguments",
      fmt::format("{}<Loop<{}, {}, {}, Tiling{{{}, {}}}, {}>>::run", type,
                  arithmetic_of(variant, device), variant.cell == Cell::kLstm, variant.projects,
                  variant.tile_rows, variant.tile_units, variant.aligned),
      device);
}

jit::Source pack_source(const Variant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_rnn_pack", kBackend, "support", "kThreads", "PackArguments",
                            fmt::format("pack<{}>", arithmetic_of(variant, device)), device);
}

jit::Source bias_source(const Variant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_rnn_biases", kBackend, "support", "kThreads", "BiasArguments",
                            fmt::format("finish_biases<{}>", jit::device_type(variant.dtype)),
                            device);
}

jit::Source step_source(const Variant& variant, const runtime::DeviceInfo& device) {
  // The exact modes need more than half of the registers.
  const bool is_exact = variant.dtype == DType::kFloat32 && variant.precision != Precision::kTf32;
  const bool fits_twice = !is_exact && device.shared_bytes_per_block > 2 * kPanelSharedBytes;
  return jit::kernel_source("keel_rnn_step", kBackend, "step",
                            fits_twice ? "kThreads, 2" : "kThreads, 1", "StepArguments",
                            fmt::format("SingleStep<{}, {}>::run", arithmetic_of(variant, device),
                                        variant.cell == Cell::kLstm),
                            device);
}

jit::Source product_source(const ProductVariant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source(
      "keel_rnn_product", kBackend, "product", "kThreads, 1", "ProductArguments",
      fmt::format("multiply<{0}, MatrixPanel<{1}, {3}>, MatrixPanel<{2}, {3}>>",
                  arithmetic_of(variant.precision, device), !variant.left_transposed,
                  variant.right_transposed, variant.aligned),
      device);
}

jit::Source partial_sums_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_rnn_partial_sums", kBackend, "product", "kThreads",
                            "ProductArguments", "add_partial_sums", device);
}

}  // namespace keel::rnn::sm80
