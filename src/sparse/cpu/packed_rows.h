// A packed weight as the loops read it.
#pragma once

#include <cstdint>
#include <vector>

#include "keel/sparse.h"
#include "sparse/packing.h"

namespace keel::sparse::cpu {

// A zero nibble reads as positions 0 and 1.
constexpr int defined_nibble(int stored) { return stored == 0 ? 0b0100 : stored; }

// Gives `values` contiguous rows and makes `meta` contiguous, copying them only if it must.
class PackedRows {
 public:
  explicit PackedRows(const PackedWeight& packed)
      : dtype_(packed.values.dtype),
        rows_(packed.values.sizes[0]),
        kept_(packed.values.sizes[1]),
        stride_(packed.values.strides[0]),
        values_(static_cast<const uint8_t*>(packed.values.data)),
        meta_(static_cast<const uint8_t*>(packed.meta.data)) {
    if (packed.values.strides[1] != 1) {
      values_ = copy(packed.values, copied_values_);
      stride_ = kept_;
    }
    if (packed.meta.strides[1] != 1 || packed.meta.strides[0] != packed.meta.sizes[1]) {
      meta_ = copy(packed.meta, copied_meta_);
    }
  }
  PackedRows(const PackedRows&) = delete;
  PackedRows& operator=(const PackedRows&) = delete;

  DType dtype() const { return dtype_; }
  int64_t rows() const { return rows_; }
  int64_t kept() const { return kept_; }  // Values in a row: a multiple of 16.
  int64_t slabs() const { return ceil_div(2 * kept_, kSlabColumns); }

  const uint8_t* values(int64_t row) const { return values_ + row * stride_; }
  const uint8_t* meta(int64_t row, int64_t slab) const {
    return meta_ + meta_offset(rows_, row, slab);
  }

  int64_t column_of(int64_t row, int64_t index) const {
    const int64_t start = index / 2 * 4;  // Of the value's group of four.
    const int byte = meta(row, start / kSlabColumns)[start % kSlabColumns / 8];
    const int nibble = defined_nibble(start % 8 == 0 ? byte & 0xf : byte >> 4);
    return start + (index % 2 == 0 ? nibble & 3 : nibble >> 2);
  }

 private:
  static const uint8_t* copy(const TensorView& matrix, std::vector<uint8_t>& storage) {
    const auto* data = static_cast<const uint8_t*>(matrix.data);
    storage.reserve(matrix.numel());
    for (int64_t row = 0; row < matrix.sizes[0]; ++row) {
      for (int64_t column = 0; column < matrix.sizes[1]; ++column) {
        storage.push_back(data[row * matrix.strides[0] + column * matrix.strides[1]]);
      }
    }
    return storage.data();
  }

  DType dtype_;
  int64_t rows_;
  int64_t kept_;
  int64_t stride_;
  const uint8_t* values_;
  const uint8_t* meta_;
  std::vector<uint8_t> copied_values_;
  std::vector<uint8_t> copied_meta_;
};

}  // namespace keel::sparse::cpu
