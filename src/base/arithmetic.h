// Arithmetic on sizes.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "base/error.h"

namespace keel {

constexpr int64_t ceil_div(int64_t count, int64_t step) {
  return count / step + (count % step != 0 ? 1 : 0);
}

constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

inline bool is_aligned_to(size_t bytes, const void* data) {
  return std::bit_cast<uintptr_t>(data) % bytes == 0;
}

// Lays out the parts of one allocation.
class Offsets {
 public:
  explicit Offsets(int64_t alignment) : alignment_(alignment) {}

  int64_t reserve(int64_t bytes) { return std::exchange(end_, end_ + round_up(bytes, alignment_)); }
  int64_t end() const { return end_; }

 private:
  int64_t alignment_;
  int64_t end_ = 0;
};

inline int64_t checked_product(std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    const int64_t before = product;
    require(!__builtin_mul_overflow(before, factor, &product),
            "a size does not fit in 64 bits: {} x {}", before, factor);
  }
  return product;
}

}  // namespace keel
