#include "attention/cpu/key_reader.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace keel::attention::cpu {
namespace {

const Panel& panel_for(const TensorView& tensor, std::optional<Panel>& panel) {
  return panel ? *panel : panel.emplace(kTile, tensor.sizes[3]);
}

bool is_dense_float32(const TensorRows& rows) {
  return rows.dtype == DType::kFloat32 && rows.column_stride == 1 &&
         rows.row_stride == rows.columns && rows.columns > 0;
}

}  // namespace

KeyReader::KeyReader(const Problem& problem)
    : problem_(problem), zeros_(1, std::max(problem.shape.head_dim, problem.shape.value_dim)) {}

void KeyReader::move_to(const Sequence& sequence, const Tile& tile) {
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

Matrix KeyReader::matrix_of(const TensorView& tensor, std::optional<Panel>& copy) const {
  if (runs_.size() == 1 && evicted_.none()) {
    const TensorRows rows = rows_in(tensor, runs_.front());
    if (is_dense_float32(rows)) return {static_cast<float*>(rows.data), rows.row_stride};
  }
  const Matrix matrix = panel_for(tensor, copy).matrix();
  if (evicted_.any()) std::fill_n(matrix.data, kTile * matrix.stride, 0.0F);
  for (const Run& run : runs_) {
    kernels_.read_rows(rows_in(tensor, run), 1, matrix.from(run.first, 0));
  }
  return matrix;
}

const ScatteredRows& KeyReader::scattered(const TensorView& tensor, std::optional<Panel>& copy) {
  const bool in_place = tensor.strides[3] == 1 && tensor.sizes[3] % kMaxLanes == 0;
  rows_.dtype = in_place ? tensor.dtype : DType::kFloat32;
  rows_.columns = round_up(tensor.sizes[3], kMaxLanes);
  rows_.rows.fill(zeros_.matrix().data);
  for (const Run& run : runs_) {
    TensorRows source = rows_in(tensor, run);
    if (!in_place) {
      const Matrix target = panel_for(tensor, copy).at(run.first);
      kernels_.read_rows(source, 1, target);
      source.data = target.data;
      source.row_stride = target.stride;
    }
    const int64_t row_bytes =
        source.columns == 0 ? 0 : source.row_stride * keel::size_of(rows_.dtype);
    for (int row = 0; row < run.count; ++row) {
      rows_.rows[run.first + row] = static_cast<const std::byte*>(source.data) + row * row_bytes;
    }
  }
  return rows_;
}

}  // namespace keel::attention::cpu
