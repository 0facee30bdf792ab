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
  Matrix key_matrix() { return matrix_of(keys_); }
  Matrix value_matrix() { return matrix_of(values_); }

  // Where they lie, for decoding, with zeros past the tile's end. Each is valid until the next call
  // of either.
  const ScatteredRows& key_rows() { return scattered(keys_); }
  const ScatteredRows& value_rows() { return scattered(values_); }

 private:
  // Keys of the tile that lie in one page. Without a page table, a batch is a page.
  struct Run {
    int64_t page = 0;
    int64_t slot = 0;
    int first = 0;
    int count = 0;
  };

  // The keys or the values.
  struct Source {
    const TensorView& tensor;
    const std::optional<TensorView>& scales;
    std::optional<Panel> copy{};  // Made on first use, since decoding seldom copies.

    const Panel& panel() { return copy ? *copy : copy.emplace(kTile, tensor.sizes[3]); }
  };

  void find_pages(const TensorView& table, const Tile& tile);
  TensorRows rows_in(const TensorView& tensor, const Run& run) const;
  void read(const Source& source, const Run& run, Matrix target) const;
  Matrix matrix_of(Source& source) const;
  const ScatteredRows& scattered(Source& source);

  const Problem& problem_;
  const Kernels& kernels_ = best_kernels();
  Panel zeros_;
  Source keys_{problem_.inputs.key, problem_.keys.scales.key};
  Source values_{problem_.inputs.value, problem_.keys.scales.value};
  int64_t sequence_ = 0;
  int64_t key_head_ = 0;
  std::vector<Run> runs_;
  Keys evicted_;
  ScatteredRows rows_;
};

}  // namespace keel::attention::cpu
