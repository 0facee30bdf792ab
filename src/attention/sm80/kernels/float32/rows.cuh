// Consecutive rows of a tensor in shared memory, padded with zeros in both directions.
#pragma once

#include "attention/sm80/kernels/stages.cuh"
#include "device/memory.cuh"

namespace keel::attention::sm80::float32 {

// All the threads of the block load and store together.
template <int kRows, int kWidth, Tiling kTiling>
struct alignas(16) SharedRows {
  float values[kRows][kWidth + kRowPadding];

  KEEL_DEVICE float4& four(int row, int column) {
    return *reinterpret_cast<float4*>(&values[row][column]);
  }

  KEEL_DEVICE float4 four(int row, int column) const {
    return *reinterpret_cast<const float4*>(&values[row][column]);
  }

  KEEL_DEVICE void start_loading(const Matrices& from, const auto& rows) {
    if (from.has_aligned_rows) {
      for_each_run<4>(from, rows, [](bool exists, float* here, const float* there) {
        start_copy<16>(exists, shared_address(here), there);
      });
    } else {
      for_each_run<1>(from, rows, [](bool exists, float* here, const float* there) {
        start_copy<4>(exists, shared_address(here), there);
      });
    }
  }

  template <class Operands>
  KEEL_DEVICE void load_float8(const Matrices& from, const auto& rows, float scale) {
    for_each_run_of_codes<u32, kRows, kWidth, kTiling.threads()>(
        from, rows, [&](int row, int column, u32 codes) {
          four(row, column) = dequantize<typename Operands::CacheElement>(codes, scale);
        });
  }

  KEEL_DEVICE void store(const Matrices& to, const Rows& rows) {
    if (to.has_aligned_rows) {
      for_each_run<4>(to, rows, [](bool exists, const float* here, float* there) {
        if (exists) *reinterpret_cast<float4*>(there) = *reinterpret_cast<const float4*>(here);
      });
    } else {
      for_each_run<1>(to, rows, [](bool exists, const float* here, float* there) {
        if (exists) *there = *here;
      });
    }
  }

 private:
  // Eight neighbouring threads share a row, which is a whole line of the cache for runs of four.
  template <int kRun, class Visit>
  KEEL_DEVICE void for_each_run(const Matrices& matrices, const auto& rows, Visit visit) {
    constexpr int kThreadsPerRow = 8;
    const StridedTensor& tensor = matrices.tensor;
#pragma unroll 1
    for (int row = threadIdx.x / kThreadsPerRow; row < kRows;
         row += kTiling.threads() / kThreadsPerRow) {
      const auto [start, exists] = find_row<float>(tensor, rows, row);
#pragma unroll(kRun == 1 ? 1 : kWidth)
      for (int done = 0; done < kWidth; done += kThreadsPerRow * kRun) {
        const int column = done + threadIdx.x % kThreadsPerRow * kRun;
        visit(exists & (column < matrices.columns), &values[row][column],
              start + column * (kRun == 1 ? tensor.strides[3] : 1));
      }
    }
  }
};

}  // namespace keel::attention::sm80::float32
