// Scratch memory for vector code.
#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "base/arithmetic.h"
#include "base/cpu/matrix.h"

namespace keel {

// Aligned to a cache line, and not initialised.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t size)
      : size_(size), data_(hwy::AllocateAligned<T>(std::max<int64_t>(size, 1))) {
    if (!data_) throw std::bad_alloc();
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }
  void fill(T value) { std::fill_n(data(), size_, value); }

 private:
  int64_t size_;
  hwy::AlignedFreeUniquePtr<T[]> data_;  // NOLINT(*-avoid-c-arrays)
};

// Its rows are padded to whole vectors. It is not initialised either.
template <typename T>
class MatrixBuffer {
 public:
  MatrixBuffer(int64_t rows, int64_t columns)
      : stride_(padded_stride(columns)), data_(checked_product({rows, stride_})) {}

  MatrixOf<T> matrix() const { return {data_.data(), stride_}; }
  MatrixOf<T> at(int64_t row, int64_t column = 0) const { return matrix().from(row, column); }
  void clear() { data_.fill(0); }

 private:
  // Rows a multiple of 512 bytes apart would fall into too few of the cache's sets.
  static constexpr int64_t padded_stride(int64_t columns) {
    const int64_t padded = round_up(columns, kMaxLanes);
    return padded % 128 == 0 ? padded + kMaxLanes : padded;
  }

  int64_t stride_;
  Buffer<T> data_;
};

}  // namespace keel
