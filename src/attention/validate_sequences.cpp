#include "attention/validate_sequences.h"

#include <array>

#include "base/dtype.h"
#include "base/error.h"

namespace keel::attention {
namespace {

constexpr std::array kIndexTypes{DType::kInt32, DType::kInt64};

}  // namespace

void validate_indices(const Argument& indices, int64_t count, Device device) {
  indices.has_shape({count}).has_dtype_in(kIndexTypes).is_on(device);
}

int64_t validate_page_table(std::string_view op, std::string_view name, const TensorView& table,
                            int64_t sequences, const TensorView& pool) {
  const int64_t pages = table.sizes[1];
  const int64_t page_size = pool.sizes[2];
  Argument(op, name, table)
      .has_dimensions(2, "[sequences, pages of a sequence]")
      .has_shape({sequences, pages})
      .has_dtype_in(kIndexTypes)
      .is_on(pool.device);
  require(pages * page_size < kExtentLimit,
          "{}: a sequence's pages must hold fewer than 2^31 keys, got {} pages of {}", op, pages,
          page_size);
  return pages * page_size;
}

Window validate_window(std::string_view op, Window window) {
  require(window.left >= -1 && window.right >= -1,
          "{}: each side of the window must be at least -1, got ({}, {})", op, window.left,
          window.right);
  const auto narrowed = [](int64_t side) { return side < kExtentLimit ? side : -1; };
  return {narrowed(window.left), narrowed(window.right)};
}

DType cache_dtype(const TensorView& query, const TensorView& key) {
  return is_float8(key.dtype) ? key.dtype : query.dtype;
}

CacheScales validate_scales(std::string_view op, const CacheScales& scales, int64_t sequences,
                            const TensorView& key) {
  const auto broadcast = [&](std::string_view name, std::optional<TensorView> scale) {
    if (!scale) return scale;
    const Argument argument(op, name, *scale);
    if (!is_float8(key.dtype))
      argument.reject("come with float8 keys, got {}", keel::name_of(key.dtype));
    argument.has_dtype(DType::kFloat32).is_on(key.device);
    const int rank = scale->rank;
    const int64_t heads = key.sizes[1];
    if (rank > 2 || (rank > 0 && scale->sizes[rank - 1] != heads) ||
        (rank == 2 && scale->sizes[0] != sequences)) {
      argument.reject("have shape [], [{1}] or [{0}, {1}], got {2}", sequences, heads,
                      argument.sizes());
    }
    scale->strides = {rank == 2 ? scale->strides[0] : 0, rank > 0 ? scale->strides[rank - 1] : 0};
    scale->sizes = {sequences, heads};
    scale->rank = 2;
    return scale;
  };
  return {broadcast("key_scale", scales.key), broadcast("value_scale", scales.value)};
}

PackedKeys validate_packing(std::string_view op, const Packing& packing, const TensorView& key) {
  const Argument query_starts(op, "cu_seq_q", packing.query_starts);
  if (packing.query_starts.rank != 1) {
    query_starts.reject("have shape [sequences + 1], got {}", query_starts.sizes());
  }
  if (query_starts.is_empty()) query_starts.reject("start with a 0, got an empty tensor");
  const int64_t sequences = packing.query_starts.sizes[0] - 1;
  validate_indices(query_starts.has_dimensions(1, "[sequences + 1]"), sequences + 1, key.device);

  KeySource source{packing.key_starts, packing.key_lengths, packing.page_table,
                   validate_scales(op, packing.scales, sequences, key)};
  if (source.starts) validate_indices({op, "cu_seq_k", *source.starts}, sequences + 1, key.device);
  if (source.lengths) validate_indices({op, "seqused_k", *source.lengths}, sequences, key.device);
  if (source.page_table && source.lengths) {
    source.starts.reset();  // The pages say where the keys lie, and the lengths how many there are.
  } else {
    require(source.starts.has_value(),
            "{}: cu_seq_k must be given, unless both block_table and seqused_k are", op);
  }
  if (!source.page_table) return {source, key.sizes[2]};
  return {source, validate_page_table(op, "block_table", *source.page_table, sequences, key)};
}

}  // namespace keel::attention
