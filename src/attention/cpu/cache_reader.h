// Finds a tile's keys and values in a cache, contiguous or paged, and never outside it.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>

#include "attention/cpu/decode_kernels.h"
#include "attention/cpu/panel.h"
#include "attention/decode/problem.h"
#include "base/arithmetic.h"

namespace keel::attention::cpu {

// An element of an int32 or int64 tensor.
inline int64_t index_at(const TensorView& tensor, int64_t offset) {
  return tensor.dtype == DType::kInt64 ? static_cast<const int64_t*>(tensor.data)[offset]
                                       : static_cast<const int32_t*>(tensor.data)[offset];
}

class CacheReader {
 public:
  explicit CacheReader(const DecodeProblem& problem)
      : problem_(problem), zeros_(1, std::max(problem.shape.head_dim, problem.shape.value_dim)) {}

  void move_to(const Tile& tile) {
    key_head_ = tile.head / problem_.shape.group();
    const int64_t page_size = problem_.inputs.key.sizes[2];
    run_count_ = 0;
    missing_.set();
    for (int first = 0; first < tile.keys;) {
      const int64_t key = tile.first_key + first;
      const Run run{.page = page_of(tile.batch, key / page_size),
                    .slot = key % page_size,
                    .first = first,
                    .count = std::min(tile.keys - first, side_from(key % page_size, page_size))};
      first += run.count;
      if (run.page < 0 || run.page >= problem_.inputs.key.sizes[0]) continue;
      runs_[run_count_++] = run;
      missing_ ^= Keys().set() >> (kTile - run.count) << run.first;
    }
  }

  // The keys past the tile's end or in no page. Their rows read as zeros.
  using Keys = std::bitset<kTile>;
  const Keys& missing() const { return missing_; }

  // Each is valid until the next call of either.
  const ScatteredRows& keys() { return gather(problem_.inputs.key, key_copy_); }
  const ScatteredRows& values() { return gather(problem_.inputs.value, value_copy_); }

 private:
  // Keys of the tile that lie in one page.
  struct Run {
    int64_t page = 0;
    int64_t slot = 0;
    int first = 0;
    int count = 0;
  };

  // A contiguous cache has one page for each sequence.
  int64_t page_of(int64_t batch, int64_t index) const {
    if (!problem_.keys.page_table) return batch;
    const TensorView& table = *problem_.keys.page_table;
    return index_at(table, batch * table.strides[0] + index * table.strides[1]);
  }

  const ScatteredRows& gather(const TensorView& tensor, std::optional<Panel>& copy) {
    const bool in_place = tensor.strides[3] == 1 && tensor.sizes[3] % kMaxLanes == 0;
    rows_.dtype = in_place ? tensor.dtype : DType::kFloat32;
    rows_.columns = round_up(tensor.sizes[3], kMaxLanes);
    rows_.rows.fill(zeros_.matrix().data);
    for (const Run& run : std::span(runs_).first(run_count_)) {
      TensorRows source = rows_of(tensor, run.page, key_head_, run.slot, run.count);
      if (!in_place) {
        if (!copy) copy.emplace(kTile, tensor.sizes[3]);
        const Matrix target = copy->at(run.first);
        best_kernels().read_rows(source, 1, target);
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

  const DecodeProblem& problem_;
  Panel zeros_;
  std::optional<Panel> key_copy_;
  std::optional<Panel> value_copy_;
  int64_t key_head_ = 0;
  std::array<Run, kTile> runs_;
  size_t run_count_ = 0;
  Keys missing_;
  ScatteredRows rows_;
};

}  // namespace keel::attention::cpu
