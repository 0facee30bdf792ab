#include "rnn/sm90/source.h"

#include <array>
#include <string>

#include "jit/spelling.h"

namespace keel::rnn::sm90 {
namespace {

const char* arithmetic_of(Precision precision) {
  return std::array{"Ieee", "Tf32x3", "Tf32"}.at(static_cast<size_t>(precision));
}

std::string arithmetic_of(const Variant& variant) {
  if (variant.dtype == DType::kFloat32) return arithmetic_of(variant.precision);
  return fmt::format("Halves<{}>", jit::device_type(variant.dtype));
}

}  // namespace

jit::Source loop_source(const Variant& variant) {
  const char* job = variant.pass == Pass::kForward ? "forward" : "backward";
  const char* type = variant.pass == Pass::kForward ? "Forward" : "Backward";
  return jit::hopper_source(
      "rnn", job, job, "kThreads, 1", fmt::format("{}Arguments", type),
      fmt::format("{}<Loop<{}, {}, {}, Tiling{{{}, {}}}, {}>>::run", type, arithmetic_of(variant),
                  variant.cell == Cell::kLstm, variant.projects, variant.tile_rows,
                  variant.tile_units, variant.aligned));
}

jit::Source pack_source(const Variant& variant) {
  return jit::hopper_source("rnn", "pack", "support", "kThreads", "PackArguments",
                            fmt::format("pack<{}>", arithmetic_of(variant)));
}

jit::Source bias_source(const Variant& variant) {
  return jit::hopper_source("rnn", "biases", "support", "kThreads", "BiasArguments",
                            fmt::format("finish_biases<{}>", jit::device_type(variant.dtype)));
}

jit::Source step_source(const Variant& variant) {
  // The exact modes need more than half of the registers.
  const bool is_exact = variant.dtype == DType::kFloat32 && variant.precision != Precision::kTf32;
  return jit::hopper_source(
      "rnn", "step", "step", is_exact ? "kThreads, 1" : "kThreads, 2", "StepArguments",
      fmt::format("SingleStep<{}, {}>::run", arithmetic_of(variant), variant.cell == Cell::kLstm));
}

jit::Source product_source(const ProductVariant& variant) {
  return jit::hopper_source(
      "rnn", "product", "product", "kThreads, 1", "ProductArguments",
      fmt::format("multiply<{0}, MatrixPanel<{1}, {3}>, MatrixPanel<{2}, {3}>>",
                  arithmetic_of(variant.precision), !variant.left_transposed,
                  variant.right_transposed, variant.aligned));
}

jit::Source partial_sums_source(const ProductVariant& /*variant*/) {
  return jit::hopper_source("rnn", "partial_sums", "product", "kThreads", "ProductArguments",
                            "add_partial_sums");
}

}  // namespace keel::rnn::sm90
