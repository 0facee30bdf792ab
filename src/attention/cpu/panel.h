// Float32 copies of a few rows of the caller's tensors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cpu/kernels.h"
#include "base/cpu/buffer.h"
#include "base/dtype.h"

namespace keel::attention::cpu {

// Some rows of one head of a [batch, heads, length, dimension] tensor.
inline TensorRows rows_of(const TensorView& tensor, int64_t batch, int64_t head, int64_t first,
                          int64_t count) {
  const auto& strides = tensor.strides;
  const int64_t columns = tensor.sizes[3];
  // The pointer of an empty tensor may be null.
  const int64_t offset =
      columns == 0 ? 0 : batch * strides[0] + head * strides[1] + first * strides[2];
  std::byte* data = static_cast<std::byte*>(tensor.data) + offset * keel::size_of(tensor.dtype);
  return {data, tensor.dtype, count, columns, strides[2], strides[3]};
}

// A matrix that starts as zeros.
class Panel : public MatrixBuffer<float> {
 public:
  Panel(int64_t rows, int64_t columns) : MatrixBuffer(rows, columns) { clear(); }
};

// A tile's rows of a tensor that is indexed by query, in both layouts.
class QueryPanels {
 public:
  QueryPanels(int64_t dimension, const Kernels& kernels)
      : kernels_(kernels), by_query_(kTile, dimension), by_dimension_(dimension, kTile) {}

  Matrix by_query() const { return by_query_.matrix(); }
  Matrix by_dimension() const { return by_dimension_.matrix(); }
  void clear() { by_dimension_.clear(); }

  void read(const TensorRows& source, float scale) {
    if (source.rows < kTile) clear();
    kernels_.read_rows(source, scale, by_query());
    kernels_.transpose(by_query(), source.rows, source.columns, by_dimension());
  }

  // Writes what `by_dimension` holds.
  void write(const TensorRows& target, float scale) {
    kernels_.transpose(by_dimension(), target.columns, target.rows, by_query());
    kernels_.write_rows(by_query(), scale, target);
  }

 private:
  const Kernels& kernels_;
  Panel by_query_;
  Panel by_dimension_;
};

}  // namespace keel::attention::cpu
