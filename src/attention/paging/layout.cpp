#include "attention/paging/layout.h"

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"

namespace keel::attention::paging {
namespace {

// Enough to outweigh a tile's checks, and little enough that a short prompt fills a GPU.
constexpr int64_t kTileBytes = 32 << 10;

bool has_wide_units(const TensorView& tensor) {
  const int last = tensor.rank - 1;
  const int element_bytes = size_of(tensor.dtype);
  for (int dim = 0; dim < last; ++dim) {
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] * element_bytes % kWidestUnit != 0)
      return false;
  }
  return tensor.strides[last] == 1 && tensor.sizes[last] * element_bytes % kWidestUnit == 0 &&
         is_aligned_to(kWidestUnit, tensor.data);
}

Tokens tokens_of(const TensorView& tensor, int unit_bytes) {
  const bool is_packed = tensor.rank == 3;
  const auto bytes = [&](int dim) { return tensor.strides[dim] * size_of(tensor.dtype); };
  return {.data = static_cast<char*>(tensor.data),
          .outer_stride = is_packed ? 0 : bytes(0),
          .head_stride = bytes(1),
          .token_stride = bytes(is_packed ? 0 : 2),
          .unit_stride = tensor.strides[tensor.rank - 1] * unit_bytes};
}

Copy copy_of(const TensorView& from, const TensorView& to, const std::optional<TensorView>& scales,
             int unit_bytes) {
  return {.from = tokens_of(from, unit_bytes * size_of(from.dtype) / size_of(to.dtype)),
          .to = tokens_of(to, unit_bytes),
          .units = static_cast<int>(to.sizes[3] * size_of(to.dtype) / unit_bytes),
          .scales = static_cast<const float*>(data_of(scales)),
          .scale_strides = {scales ? scales->strides[0] : 0, scales ? scales->strides[1] : 0}};
}

template <class T>
Vector<T> vector_of(const TensorView& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0]};
}

}  // namespace

Append lay_out(const NewTokens& tokens, const PagedCache& cache) {
  const bool is_wide = tokens.key.dtype == cache.key.dtype && has_wide_units(tokens.key) &&
                       has_wide_units(tokens.value) && has_wide_units(cache.key) &&
                       has_wide_units(cache.value);
  Append append{};
  append.unit_bytes = is_wide ? kWidestUnit : size_of(cache.key.dtype);
  append.keys = copy_of(tokens.key, cache.key, cache.scales.key, append.unit_bytes);
  append.values = copy_of(tokens.value, cache.value, cache.scales.value, append.unit_bytes);
  append.heads = static_cast<int>(cache.key.sizes[1]);
  append.rows = tokens.sequence ? 1 : static_cast<int>(cache.lengths.sizes[0]);
  append.first_sequence = static_cast<int>(tokens.sequence.value_or(0));
  append.tokens = static_cast<int>(tokens.key.sizes[tokens.cu_seq ? 0 : 2]);
  append.skips_idle = !tokens.cu_seq && !tokens.sequence;
  if (tokens.cu_seq && tokens.cu_seq->dtype == DType::kInt32) {
    append.cu_seq_32 = vector_of<const int>(*tokens.cu_seq);
  } else if (tokens.cu_seq) {
    append.cu_seq_64 = vector_of<const long long>(*tokens.cu_seq);
  }

  append.pages = static_cast<int>(cache.key.sizes[0]);
  append.page_size = static_cast<int>(cache.key.sizes[2]);
  append.lengths = vector_of<int>(cache.lengths);
  if (cache.new_lengths) append.new_lengths = vector_of<int>(*cache.new_lengths);
  append.columns = 1;
  if (const auto& table = cache.page_table) {
    append.columns = static_cast<int>(table->sizes[1]);
    append.page_table = static_cast<const int*>(table->data);
    append.table_row_stride = table->strides[0];
    append.table_column_stride = table->strides[1];
  }
  if (cache.is_shared) append.is_shared = vector_of<const unsigned char>(*cache.is_shared);
  return append;
}

int tile_tokens(const Append& append) {
  const int64_t units = int64_t{append.heads} * (int64_t{append.keys.units} + append.values.units);
  const int64_t token_bytes = std::max<int64_t>(units * append.unit_bytes, 1);
  return static_cast<int>(std::clamp<int64_t>(kTileBytes / token_bytes, 1, kBlockThreads));
}

}  // namespace keel::attention::paging
