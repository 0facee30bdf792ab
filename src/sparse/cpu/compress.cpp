// Between dense and packed weights, one slab of a row at a time.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <vector>

#include "base/cpu/work.h"
#include "base/fault.h"
#include "sparse/cpu/backend.h"
#include "sparse/cpu/packed_rows.h"
#include "sparse/pattern.h"

namespace keel::sparse::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kGroups = kSlabColumns / 4;
constexpr int64_t kTaskRows = 64;  // Fills whole cache lines of `meta`.
constexpr int64_t kNone = std::numeric_limits<int64_t>::max();

using DenseSlab = std::array<uint32_t, kGroups>;  // A word for each group of four.

struct PackedSlab {
  std::array<uint8_t, kSlabColumns / 2> values{};
  std::array<uint8_t, kSlabRowBytes> meta{};
};

// By the set of positions that hold a value.
constexpr std::array<uint8_t, 16> kNibbles = [] {
  std::array<uint8_t, 16> nibbles{};
  for (unsigned set = 1; set < 16; ++set) {
    const int first = set == 8 ? 0 : std::countr_zero(set);
    const int second = std::has_single_bit(set) ? 3 : std::countr_zero(set & (set - 1));
    nibbles[set] = first | second << 2;
  }
  return nibbles;
}();

// Returns a bit for each group that holds more than two values.
uint32_t pack(const DenseSlab& dense, PackedSlab& packed) {
  constexpr uint32_t kCrowdedSets = 1 << 7 | 1 << 11 | 1 << 13 | 1 << 14 | 1 << 15;
  uint32_t crowded = 0;
  for (int group = 0; group < kGroups; ++group) {
    // A one in each byte whose magnitude is not zero. The product gathers them in the top byte.
    const uint32_t ones = ((dense[group] & 0x7F7F7F7F) + 0x7F7F7F7F) >> 7 & 0x01010101;
    const uint32_t set = ones * 0x01020408 >> 24;
    const uint32_t kept = dense[group] & ones * 0xFF;
    const int nibble = kNibbles[set];
    packed.values[2 * group] = kept >> 8 * (nibble & 3);
    packed.values[2 * group + 1] = kept >> 8 * (nibble >> 2);
    packed.meta[group / 2] |= nibble << 4 * (group % 2);
    crowded |= (kCrowdedSets >> set & 1) << group;
  }
  return crowded;
}

// By nibble: the factors that move its two values to their bytes.
constexpr auto kPlaceValues = [] {
  std::array<std::array<uint32_t, 2>, 16> places{};
  for (int stored = 0; stored < 16; ++stored) {
    const int nibble = defined_nibble(stored);
    places[stored] = {1U << 8 * (nibble & 3), 1U << 8 * (nibble >> 2)};
  }
  return places;
}();

// Rounds `groups` up to a pair, which the padding of the values allows.
DenseSlab unpack(const uint8_t* values, const uint8_t* meta, int64_t groups) {
  DenseSlab dense{};
  for (int group = 0; group < groups; group += 2, values += 4, ++meta) {
    const auto& low = kPlaceValues[*meta & 15];
    const auto& high = kPlaceValues[*meta >> 4];
    dense[group] = values[0] * low[0] | values[1] * low[1];
    dense[group + 1] = values[2] * high[0] | values[3] * high[1];
  }
  return dense;
}

DenseSlab read_slab(const TensorView& weight, int64_t row, int64_t first_column) {
  const int64_t stride = weight.strides[1];
  const int64_t count = std::min(kSlabColumns, weight.sizes[1] - first_column);
  const auto* source =
      static_cast<const uint8_t*>(weight.data) + row * weight.strides[0] + first_column * stride;
  std::array<uint8_t, kSlabColumns> bytes{};
  if (stride == 1) {
    std::memcpy(bytes.data(), source, count);
  } else {
    for (int64_t column = 0; column < count; ++column) bytes[column] = source[column * stride];
  }
  return std::bit_cast<DenseSlab>(bytes);
}

// Returns the index of the row's first crowded group, or kNone. Rows of padding have only `meta`.
int64_t compress_row(const TensorView& weight, const PackedWeight& packed, int64_t row) {
  const int64_t rows = weight.sizes[0];
  const int64_t columns = weight.sizes[1];
  const int64_t kept = packed.values.sizes[1];
  int64_t fault = kNone;
  for (int64_t column = 0; column < columns; column += kSlabColumns) {
    PackedSlab slab;
    if (row < rows) {
      if (const uint32_t crowded = pack(read_slab(weight, row, column), slab)) {
        fault = std::min(fault, row * columns + column + 4 * std::countr_zero(crowded));
      }
      std::memcpy(static_cast<uint8_t*>(packed.values.data) + row * kept + column / 2,
                  slab.values.data(), std::min(kSlabColumns / 2, kept - column / 2));
    }
    const int64_t offset = meta_offset(rows, row, column / kSlabColumns);
    std::ranges::copy(slab.meta, static_cast<uint8_t*>(packed.meta.data) + offset);
  }
  return fault;
}

}  // namespace

void compress(const TensorView& weight, const PackedWeight& packed,
              const std::optional<TensorView>& fault, const Context& context) {
  std::vector<int64_t> faults(thread_count(context), kNone);
  parallel_for_parts(context, packed.meta.sizes[0], kTaskRows, [&](Range rows, int worker) {
    int64_t first = faults[worker];
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      first = std::min(first, compress_row(weight, packed, row));
    }
    faults[worker] = first;
  });
  const int64_t first = std::ranges::min(faults);
  if (fault) *static_cast<int64_t*>(fault->data) = first == kNone ? kNoFault : first;
}

void check_width(device::Operator op, const PackedWeight& packed, int64_t columns,
                 const Context& /*context*/) {
  const PackedRows weight(packed);
  for (int64_t row = 0; row < weight.rows(); ++row) {
    for (int64_t index = columns / 4 * 2; index < weight.kept(); ++index) {
      const int64_t column = weight.column_of(row, index);
      if ((weight.values(row)[index] & 0x7f) != 0 && column >= columns) {
        throw_fault({op, device::FaultKind::kWidth, column, static_cast<unsigned>(columns)});
      }
    }
  }
}

void apply_pattern(const TensorView& weight, const TensorView& meta, const TensorView& output,
                   const Context& context) {
  const int64_t columns = weight.sizes[1];
  const auto copy_row = [&]<class Bits>(int64_t row, Bits* to) {
    const Bits* from = static_cast<const Bits*>(weight.data) + row * weight.strides[0];
    for (int64_t first = 0; first < columns; first += 8) {
      const int64_t place =
          meta_offset(weight.sizes[0], row, first / kSlabColumns) + first % kSlabColumns / 8;
      const unsigned kept = kept_columns(static_cast<const uint8_t*>(meta.data)[place]);
      for (int64_t i = 0; i < std::min<int64_t>(8, columns - first); ++i) {
        to[first + i] = from[(first + i) * weight.strides[1]] * (kept >> i & 1);
      }
    }
  };
  parallel_for_parts(context, weight.sizes[0], kTaskRows, [&](Range rows, int /*worker*/) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      if (weight.dtype == DType::kFloat32) {
        copy_row(row, static_cast<uint32_t*>(output.data) + row * columns);
      } else {
        copy_row(row, static_cast<uint16_t*>(output.data) + row * columns);
      }
    }
  });
}

void decompress(const PackedWeight& packed, const TensorView& weight, const Context& context) {
  const PackedRows source(packed);
  const int64_t columns = weight.sizes[1];
  parallel_for_parts(context, source.rows(), kTaskRows, [&](Range rows, int /*worker*/) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      for (int64_t column = 0; column < columns; column += kSlabColumns) {
        const int64_t count = std::min(kSlabColumns, columns - column);
        const DenseSlab dense = unpack(source.values(row) + column / 2,
                                       source.meta(row, column / kSlabColumns), ceil_div(count, 4));
        std::memcpy(static_cast<uint8_t*>(weight.data) + row * columns + column, dense.data(),
                    count);
      }
    }
  });
}

}  // namespace keel::sparse::cpu
