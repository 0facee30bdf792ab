// The vector kernels on every instruction set. The Python tests see only the best one.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "base/calls.h"
#include "base/cpu/float8.h"
#include "base/cpu/half.h"
#include "base/each_target.h"
#include "keel/sparse.h"
#include "sparse/packing.h"

namespace keel::sparse::cpu {
namespace {

template <typename T>
TensorView matrix(std::vector<T>& data, DType dtype, int64_t rows) {
  return contiguous_view(data.data(), dtype, {rows, std::ssize(data) / rows});
}

TensorView vector(std::vector<float>& data) {
  return contiguous_view(data.data(), DType::kFloat32, {std::ssize(data)});
}

KEEL_ON_EACH_TARGET(SparseKernels);

TEST_P(SparseKernels, QuantizingKeepsEveryValueAndRoundsHalvesToEven) {
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    const Float8Format& format = float8_format(dtype);
    std::vector<Float16> row{Float16(format.largest)};
    std::vector<uint8_t> expected{static_cast<uint8_t>(dtype == DType::kFloat8E4M3 ? 0x7E : 0x7B)};
    for (int code = 0; code < 256; ++code) {
      if (!(std::abs(format.values[code]) < format.largest)) continue;
      row.emplace_back(format.values[code]);
      row.emplace_back((format.values[code] + format.values[code + 1]) / 2);
      expected.push_back(code);
      expected.push_back(code + code % 2);
    }
    std::vector<uint8_t> codes(row.size());
    std::vector<float> scale(1);
    quantize_rows(matrix(row, DType::kFloat16, 1), matrix(codes, dtype, 1), vector(scale), {});
    EXPECT_EQ(scale[0], 1);
    EXPECT_EQ(codes, expected);

    row[3] = Float16(-std::numeric_limits<float>::quiet_NaN());
    quantize_rows(matrix(row, DType::kFloat16, 1), matrix(codes, dtype, 1), vector(scale), {});
    EXPECT_TRUE(std::isnan(scale[0]));
    EXPECT_EQ(codes, std::vector(row.size(), kFloat8NaN));
  }
}

// Each row of the weight holds one code among zeros, so that every sum is exact.
void check_every_code(DType dtype, int64_t tokens) {
  constexpr int64_t kRows = 256 + 3;
  constexpr int64_t kColumns = 160;
  std::minstd_rand random(tokens);
  std::vector<uint8_t> dense(kRows * kColumns);
  std::vector<int64_t> places;
  for (int64_t row = 0; row < kRows; ++row) {
    places.push_back(random() % kColumns);
    dense[row * kColumns + places.back()] = row % 256;
  }
  std::vector<uint8_t> values(kRows * values_per_row(kColumns));
  std::vector<uint8_t> meta(meta_rows(kRows) * meta_columns(kColumns));
  const PackedWeight weight{matrix(values, dtype, kRows),
                            matrix(meta, DType::kUInt8, meta_rows(kRows))};
  compress(matrix(dense, dtype, kRows), weight, std::nullopt, {});

  std::vector<uint8_t> input(tokens * kColumns);
  std::ranges::generate(input, [&] { return random() & 0xFB; });  // Never NaN.
  std::vector<float> input_scale(tokens, 2);
  std::vector<float> weight_scale(kRows, 0.5F);
  std::vector<float> output(tokens * kRows);
  scaled_linear({matrix(input, DType::kFloat8E4M3, tokens), vector(input_scale), weight,
                 vector(weight_scale), std::nullopt},
                matrix(output, DType::kFloat32, tokens), {});

  for (int64_t i = 0; i < tokens * kRows; ++i) {
    const int64_t row = i % kRows;
    const float expected = float8_format(dtype).values[row % 256] *
                           kE4M3.values[input[i / kRows * kColumns + places[row]]];
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(output[i]) : output[i] == expected)
        << output[i] << " for " << expected << " in row " << row << " of token " << i / kRows
        << " of " << tokens;
  }
}

TEST_P(SparseKernels, EveryWeightCodeMeetsTheInputAtItsPosition) {
  for (const int64_t tokens : {1, 2, 7, 13, 40, 64 + 20, 256 + 1}) {
    check_every_code(DType::kFloat8E4M3, tokens);
    check_every_code(DType::kFloat8E5M2, tokens);
  }
}

}  // namespace
}  // namespace keel::sparse::cpu
