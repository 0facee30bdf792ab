// Runs an FP8 2:4 sparse linear layer on the CPU, and compares it with a plain loop. No torch.
#include <keel/sparse.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <vector>

namespace {

using keel::DType;

constexpr int64_t kTokens = 4;
constexpr int64_t kInputs = 128;
constexpr int64_t kOutputs = 64;

// The library takes views, and leaves the memory to its caller.
template <class Element>
keel::TensorView vector_view(std::vector<Element>& elements, DType dtype) {
  return {elements.data(), dtype, keel::Device{}, 1, {std::ssize(elements)}, {1}};
}

template <class Element>
keel::TensorView matrix_view(std::vector<Element>& elements, DType dtype, int64_t rows) {
  const int64_t columns = std::ssize(elements) / rows;
  return {elements.data(), dtype, keel::Device{}, 2, {rows, columns}, {columns, 1}};
}

struct Quantized {
  std::vector<uint8_t> elements;
  std::vector<float> scales;
};

Quantized quantize(std::vector<float>& matrix, int64_t rows, const keel::Context& context) {
  Quantized result{std::vector<uint8_t>(matrix.size()), std::vector<float>(rows)};
  keel::sparse::quantize_rows(matrix_view(matrix, DType::kFloat32, rows),
                              matrix_view(result.elements, DType::kFloat8E4M3, rows),
                              vector_view(result.scales, DType::kFloat32), context);
  return result;
}

std::vector<float> sparse_product(std::vector<float>& input, std::vector<float>& weight) {
  keel::Context context;
  context.threads = 2;

  Quantized fp8_weight = quantize(weight, kOutputs, context);
  std::vector<uint8_t> values(kOutputs * kInputs / 2);
  std::vector<uint8_t> meta(kOutputs * kInputs / 8);
  const keel::sparse::PackedWeight packed{matrix_view(values, DType::kFloat8E4M3, kOutputs),
                                          matrix_view(meta, DType::kUInt8, kOutputs)};
  keel::sparse::compress(matrix_view(fp8_weight.elements, DType::kFloat8E4M3, kOutputs), packed,
                         /*fault=*/std::nullopt, context);

  Quantized fp8_input = quantize(input, kTokens, context);
  std::vector<float> output(kTokens * kOutputs);
  keel::sparse::scaled_linear(
      {.input = matrix_view(fp8_input.elements, DType::kFloat8E4M3, kTokens),
       .input_scale = vector_view(fp8_input.scales, DType::kFloat32),
       .weight = packed,
       .weight_scale = vector_view(fp8_weight.scales, DType::kFloat32),
       .bias = std::nullopt},
      matrix_view(output, DType::kFloat32, kTokens), context);
  return output;
}

}  // namespace

int main() try {
  // Two of every four weights are zero.
  std::vector<float> input(kTokens * kInputs);
  std::vector<float> weight(kOutputs * kInputs);
  for (int i = 0; i < std::ssize(input); ++i) input[i] = 1.5F + std::sin(i * 0.7F);
  for (int i = 0; i < std::ssize(weight); i += 2) weight[i] = 1.5F + std::cos(i * 0.3F);

  const std::vector<float> output = sparse_product(input, weight);

  double worst = 0;
  for (int64_t token = 0; token < kTokens; ++token) {
    for (int64_t row = 0; row < kOutputs; ++row) {
      double exact = 0;
      for (int64_t column = 0; column < kInputs; ++column) {
        exact += input[token * kInputs + column] * weight[row * kInputs + column];
      }
      worst = std::max(std::abs(output[token * kOutputs + row] / exact - 1), worst);
    }
  }
  std::printf("The largest relative error is %.2f%%.\n", 100 * worst);
  // FP8 rounds each of the two factors by at most one part in 16.
  return worst <= 2.0 / 16 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
