#include "attention/paging/cpu/backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>
#include <vector>

#include "base/cpu/float8.h"
#include "base/cpu/half.h"
#include "base/fault.h"
#include "base/parallel.h"

namespace keel::attention::paging::cpu {
namespace {

// Consecutive new tokens of one sequence.
struct Tile {
  int row;
  Span tokens;
  int position;  // Of the first, in the sequence.
};

bool is_idle(const Append& append, int sequence) {
  const auto has_page = [&](int column) { return append.page_at(sequence, column) != kNoPage; };
  return append.lengths[sequence] == 0 &&
         std::ranges::none_of(std::views::iota(0, append.columns), has_page);
}

std::vector<Tile> checked_tiles(const Append& append) {
  const int most_tokens = tile_tokens(append);
  std::vector<Tile> tiles;
  for (int row = 0; row < append.rows; ++row) {
    const int sequence = append.first_sequence + row;
    const Span span = append.span_of(row);
    throw_if_any(append.check_span(row, span));
    if (append.skips_idle && is_idle(append, sequence)) continue;

    const int length = append.lengths[sequence];
    for (long long index = 0; index < span.size(); ++index) {
      throw_if_any(append.check_token(sequence, length, index));
    }
    for (long long first = span.begin; first < span.end; first += most_tokens) {
      tiles.push_back({.row = row,
                       .tokens = {first, std::min(first + most_tokens, span.end)},
                       .position = length + static_cast<int>(first - span.begin)});
    }
  }
  return tiles;
}

void quantize(DTypes dtypes, const char* from, char* to, float scale) {
  const float value = with_float_type(dtypes.tokens, [&]<typename T>(T element) {
    std::memcpy(&element, from, sizeof(T));
    return static_cast<float>(element);
  });
  const Float8Format& format = float8_format(dtypes.cache);
  if (std::isfinite(value)) throw_if_any(check_fit(value / scale, format.largest));
  *to =
      static_cast<char>(std::isfinite(value) ? round_to_float8(format, value / scale) : kFloat8NaN);
}

void copy_tile(const Append& append, DTypes dtypes, const Copy& copy, const Tile& tile) {
  const int sequence = append.first_sequence + tile.row;
  const bool is_dense = dtypes.tokens == dtypes.cache &&
                        copy.from.unit_stride == append.unit_bytes &&
                        copy.to.unit_stride == append.unit_bytes;
  const int step = is_dense ? copy.units : 1;
  const size_t bytes = static_cast<size_t>(step) * append.unit_bytes;
  for (int index = 0; index < tile.tokens.size(); ++index) {
    const int position = tile.position + index;
    const int page = append.page_at(sequence, position / append.page_size);
    for (int head = 0; head < append.heads; ++head) {
      for (int unit = 0; unit < copy.units; unit += step) {
        const char* from = copy.from.at(tile.row, head, tile.tokens.begin + index, unit);
        char* to = copy.to.at(page, head, position % append.page_size, unit);
        if (dtypes.tokens == dtypes.cache) {
          std::memmove(to, from, bytes);  // The new tokens may be a view of the cache.
        } else {
          quantize(dtypes, from, to, copy.scale(sequence, head));
        }
      }
    }
  }
}

}  // namespace

void run(const Append& append, DTypes dtypes, const Context& context) {
  const std::vector<Tile> tiles = checked_tiles(append);
  parallel_for(context, std::ssize(tiles), [&](int64_t task, int) {
    copy_tile(append, dtypes, append.keys, tiles[task]);
    copy_tile(append, dtypes, append.values, tiles[task]);
  });
  if (append.new_lengths.data != nullptr) {
    for (int row = 0; row < append.rows; ++row) append.write_new_length(row);
    return;
  }
  for (const Tile& tile : tiles) {
    append.lengths[append.first_sequence + tile.row] += static_cast<int>(tile.tokens.size());
  }
}

}  // namespace keel::attention::paging::cpu
