// Finds a tile's keys and values, whether they are dense, packed or paged. Each thread has its own.
#pragma once

#include <bitset>
#include <optional>
#include <vector>

#include "attention/cpu/decode_kernels.h"
#include "attention/cpu/panel.h"
#include "attention/cpu/sequences.h"

namespace keel::attention::cpu {

class KeyReader {
 public:
  explicit KeyReader(const Problem& problem);

  void move_to(const Sequence& sequence, const Tile& tile);

  // The tile's keys that lie in evicted pages. Their rows read as zeros.
  using Keys = std::bitset<kTile>;
  const Keys& evicted() const { return evicted_; }

  // As float32, for the matrix products. Each is valid until the next move.
  Matrix key_matrix() { return matrix_of(problem_.inputs.key, key_copy_); }
  Matrix value_matrix() { return matrix_of(problem_.inputs.value, value_copy_); }

  // Where they lie, for decoding, with zeros past the tile's end. Each is valid until the next call
  // of either.
  const ScatteredRows& key_rows() { return scattered(problem_.inputs.key, key_copy_); }
  const ScatteredRows& value_rows() { return scattered(problem_.inputs.value, value_copy_); }

 private:
  // Keys of the tile that lie in one page. Without a page table, a batch is a page.
  struct Run {
    int64_t page = 0;
    int64_t slot = 0;
    int first = 0;
    int count = 0;
  };

  void find_pages(const TensorView& table, const Tile& tile);
  TensorRows rows_in(const TensorView& tensor, const Run& run) const;
  Matrix matrix_of(const TensorView& tensor, std::optional<Panel>& copy) const;
  const ScatteredRows& scattered(const TensorView& tensor, std::optional<Panel>& copy);

  const Problem& problem_;
  const Kernels& kernels_ = best_kernels();
  Panel zeros_;
  std::optional<Panel> key_copy_;  // Made on first use, since decoding seldom copies.
  std::optional<Panel> value_copy_;
  int64_t key_head_ = 0;
  std::vector<Run> runs_;
  Keys evicted_;
  ScatteredRows rows_;
};

}  // namespace keel::attention::cpu
