#include "attention/cpu/key_reader.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace keel::attention::cpu {
namespace {

bool is_dense_float32(const TensorRows& rows) {
  return rows.dtype == DType::kFloat32 && rows.column_stride == 1 &&
         rows.row_stride == rows.columns && rows.columns > 0;
}

}  // namespace

KeyReader::KeyReader(const Problem& problem)
    : problem_(problem), zeros_(1, std::max(problem.shape.head_dim, problem.shape.value_dim)) {}

void KeyReader::move_to(const Sequence& sequence, const Tile& tile) {
  sequence_ = tile.batch;
  key_head_ = tile.head / problem_.shape.group();
  runs_.clear();
  evicted_.reset();
  if (problem_.keys.page_table) return find_pages(*problem_.keys.page_table, tile);
  runs_.push_back({sequence.batch, sequence.first_key + tile.first_key, 0, tile.keys});
}

void KeyReader::find_pages(const TensorView& table, const Tile& tile) {
  const int64_t page_size = problem_.inputs.key.sizes[2];
  for (int first = 0; first < tile.keys;) {
    const int64_t key = tile.first_key + first;
    const Run run{.page = index_at(table, tile.batch, key / page_size),
                  .slot = key % page_size,
                  .first = first,
                  .count = std::min(tile.keys - first, side_from(key % page_size, page_size))};
    first += run.count;
    if (run.page == kEvictedPage) {
      evicted_ |= Keys().set() >> (kTile - run.count) << run.first;
    } else {
      runs_.push_back(run);
    }
  }
}

TensorRows KeyReader::rows_in(const TensorView& tensor, const Run& run) const {
  return rows_of(tensor, run.page, key_head_, run.slot, run.count);
}

void KeyReader::read(const Source& source, const Run& run, Matrix target) const {
  const TensorRows rows = rows_in(source.tensor, run);
  if (!is_float8(rows.dtype)) return kernels_.read_rows(rows, 1, target);
  const auto& scales = source.scales;
  const float scale =
      scales ? static_cast<const float*>(
                   scales->data)[sequence_ * scales->strides[0] + key_head_ * scales->strides[1]]
             : 1;
  kernels_.dequantize_rows(rows, scale, target);
}

Matrix KeyReader::matrix_of(Source& source) const {
  if (runs_.size() == 1 && evicted_.none()) {
    const TensorRows rows = rows_in(source.tensor, runs_.front());
    if (is_dense_float32(rows)) return {static_cast<float*>(rows.data), rows.row_stride};
  }
  const Matrix matrix = source.panel().matrix();
  if (evicted_.any()) std::fill_n(matrix.data, kTile * matrix.stride, 0.0F);
  for (const Run& run : runs_) read(source, run, matrix.from(run.first, 0));
  return matrix;
}

const ScatteredRows& KeyReader::scattered(Source& source) {
  const TensorView& tensor = source.tensor;
  const bool in_place =
      !is_float8(tensor.dtype) && tensor.strides[3] == 1 && tensor.sizes[3] % kMaxLanes == 0;
  rows_.dtype = in_place ? tensor.dtype : DType::kFloat32;
  rows_.columns = round_up(tensor.sizes[3], kMaxLanes);
  rows_.rows.fill(zeros_.matrix().data);
  for (const Run& run : runs_) {
    TensorRows found = rows_in(tensor, run);
    if (!in_place) {
      const Matrix target = source.panel().at(run.first);
      read(source, run, target);
      found.data = target.data;
      found.row_stride = target.stride;
    }
    const int64_t row_bytes =
        found.columns == 0 ? 0 : found.row_stride * keel::size_of(rows_.dtype);
    for (int row = 0; row < run.count; ++row) {
      rows_.rows[run.first + row] = static_cast<const std::byte*>(found.data) + row * row_bytes;
    }
  }
  return rows_;
}

}  // namespace keel::attention::cpu
