// The public function: validate, lay out, then hand the copy to the back end of the cache's device.
#include <algorithm>
#include <string_view>

#include "attention/paging/cpu/backend.h"
#include "attention/paging/layout.h"
#include "attention/validate_sequences.h"
#include "base/argument.h"
#include "base/backend.h"
#include "base/dtype.h"
#include "keel/paged_cache.h"

#if KEEL_WITH_CUDA
#include "attention/paging/cuda/backend.h"
#endif

namespace keel::attention {
namespace {

constexpr std::string_view kAppend = "PagedCache.append";

void validate_cache(const PagedCache& cache) {
  constexpr std::string_view kPool = "[pages, key_heads, page_size, dimension]";
  const TensorView& key = cache.key;
  const Argument keys(kAppend, "the cache's key", key);
  keys.has_dimensions(4, kPool).is_writable();
  if (!is_float8(key.dtype)) keys.has_dtype_in(kWideFloats);
  Argument(kAppend, "the cache's value", cache.value)
      .has_dimensions(4, kPool)
      .has_shape({key.sizes[0], key.sizes[1], key.sizes[2], cache.value.sizes[3]})
      .has_dtype(key.dtype)
      .is_on(key.device)
      .is_writable();
  if (cache.page_table) {
    Argument(kAppend, "page_table", *cache.page_table)
        .has_dimensions(2, "[batch, pages of a sequence]")
        .has_dtype(DType::kInt32)
        .is_on(key.device);
  }
  const int64_t batch = cache.page_table.value_or(cache.lengths).sizes[0];
  const auto lengths = [&](std::string_view name, const TensorView& tensor) {
    return Argument(kAppend, name, tensor)
        .has_shape({batch})
        .has_dtype(DType::kInt32)
        .is_on(key.device);
  };
  const Argument old_lengths = lengths("lengths", cache.lengths);
  (cache.new_lengths ? lengths("new_lengths", *cache.new_lengths) : old_lengths).is_writable();
  if (cache.is_shared) {
    Argument(kAppend, "is_shared", *cache.is_shared)
        .has_shape({key.sizes[0]})
        .has_dtype(DType::kBool)
        .is_on(key.device);
  }

  const int64_t columns = cache.page_table ? cache.page_table->sizes[1] : 1;
  require(columns * key.sizes[2] < kExtentLimit,
          "{}: a sequence's pages must hold fewer than 2^31 keys, got {} pages of {}", kAppend,
          columns, key.sizes[2]);
  const int64_t widest = std::max(key.sizes[3], cache.value.sizes[3]);
  require(key.sizes[1] * widest < kExtentLimit,
          "{}: a token must have fewer than 2^31 features, got {} heads of {}", kAppend,
          key.sizes[1], widest);
}

void validate_tokens(const NewTokens& tokens, const PagedCache& cache) {
  const int64_t batch = cache.lengths.sizes[0];
  if (tokens.sequence) {
    require(!tokens.cu_seq, "{}: there must be at most one of sequence and cu_seq, got both",
            kAppend);
    require(!cache.new_lengths,
            "{}: there must be at most one of sequence and new_lengths, got both", kAppend);
    require(0 <= *tokens.sequence && *tokens.sequence < batch,
            "{}: sequence must be from 0 to {}, got {}", kAppend, batch - 1, *tokens.sequence);
  }
  if (tokens.cu_seq) {
    validate_indices({kAppend, "cu_seq", *tokens.cu_seq}, batch + 1, cache.key.device);
  }

  const bool quantizes =
      is_float8(cache.key.dtype) && std::ranges::count(kWideFloats, tokens.key.dtype) != 0;
  const auto fits = [&](std::string_view name, const TensorView& tensor, const TensorView& pool) {
    const Argument argument(kAppend, name, tensor);
    if (tokens.cu_seq) {
      argument.has_dimensions(3, "[tokens, key_heads, dimension]")
          .has_shape({tokens.key.sizes[0], pool.sizes[1], pool.sizes[3]});
    } else {
      argument.has_dimensions(4, "[batch, key_heads, tokens, dimension]")
          .has_shape(
              {tokens.sequence ? 1 : batch, pool.sizes[1], tokens.key.sizes[2], pool.sizes[3]});
    }
    argument.has_dtype(quantizes ? tokens.key.dtype : pool.dtype).is_on(pool.device);
  };
  fits("key", tokens.key, cache.key);
  fits("value", tokens.value, cache.value);
}

}  // namespace

void append(const NewTokens& tokens, const PagedCache& cache, const Context& context) {
  validate_cache(cache);
  validate_tokens(tokens, cache);
  PagedCache scaled = cache;
  scaled.scales = validate_scales(kAppend, cache.scales, cache.lengths.sizes[0], cache.key);
  const paging::Append layout = paging::lay_out(tokens, scaled);
  const paging::DTypes dtypes{tokens.key.dtype, cache.key.dtype};
  const Device device = cache.key.device;
  if (device.kind == Device::Kind::kCpu) return paging::cpu::run(layout, dtypes, context);
#if KEEL_WITH_CUDA
  paging::cuda::run(layout, dtypes, runtime::CallStream(device.index, context));
#else
  reject_without_cuda(kAppend, device);
#endif
}

}  // namespace keel::attention
