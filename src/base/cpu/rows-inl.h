// Moves rows between the caller's tensors and float32 scratch memory.
#if defined(KEEL_BASE_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_BASE_ROWS_INL_H
#undef KEEL_BASE_ROWS_INL_H
#else
#define KEEL_BASE_ROWS_INL_H
#endif

#include <type_traits>

#include "base/cpu/floats-inl.h"
#include "base/cpu/half.h"
#include "base/cpu/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace keel::HWY_NAMESPACE {

HWY_INLINE int64_t vector_columns(const TensorRows& tensor) {
  return tensor.column_stride == 1 ? tensor.columns / kLanes * kLanes : 0;
}

template <typename T>
void read_rows_of(const TensorRows source, float scale, MatrixOf<float> target) {
  const int64_t vectorised = vector_columns(source);
  for (int64_t row = 0; row < source.rows; ++row) {
    const T* from = static_cast<const T*>(source.data) + row * source.row_stride;
    float* to = target.row(row);
    for (int64_t column = 0; column < vectorised; column += kLanes) {
      store(hn::Mul(load(from + column), splat(scale)), to + column);
    }
    for (int64_t column = vectorised; column < source.columns; ++column) {
      to[column] = static_cast<float>(from[column * source.column_stride]) * scale;
    }
  }
}

template <typename T>
void write_rows_of(MatrixOf<float> source, float scale, const TensorRows target) {
  const int64_t vectorised = vector_columns(target);
  for (int64_t row = 0; row < target.rows; ++row) {
    const float* from = source.row(row);
    T* to = static_cast<T*>(target.data) + row * target.row_stride;
    for (int64_t column = 0; column < vectorised; column += kLanes) {
      store(hn::Mul(load(from + column), splat(scale)), to + column);
    }
    for (int64_t column = vectorised; column < target.columns; ++column) {
      to[column * target.column_stride] = static_cast<T>(from[column] * scale);
    }
  }
}

inline void read_rows(const TensorRows& source, float scale, MatrixOf<float> target) {
  if (source.columns == 0) return;
  with_float_type(source.dtype, [&]<typename T>(T) { read_rows_of<T>(source, scale, target); });
}

inline void write_rows(MatrixOf<float> source, float scale, const TensorRows& target) {
  if (target.columns == 0) return;
  with_float_type(target.dtype, [&]<typename T>(T) { write_rows_of<T>(source, scale, target); });
}

template <typename T>
inline constexpr int kSquare = std::is_same_v<T, float> && HWY_TARGET != HWY_SCALAR ? 4 : 1;

template <typename T>
HWY_INLINE void transpose_square(MatrixOf<T> source, MatrixOf<T> target) {
  *target.data = *source.data;
}

#if HWY_TARGET != HWY_SCALAR
HWY_INLINE void transpose_square(MatrixOf<float> source, MatrixOf<float> target) {
  const hn::FixedTag<float, kSquare<float>> tag;
  const auto a = hn::LoadU(tag, source.row(0));
  const auto b = hn::LoadU(tag, source.row(1));
  const auto c = hn::LoadU(tag, source.row(2));
  const auto d = hn::LoadU(tag, source.row(3));
  const auto ac_low = hn::InterleaveLower(tag, a, c);
  const auto bd_low = hn::InterleaveLower(tag, b, d);
  const auto ac_high = hn::InterleaveUpper(tag, a, c);
  const auto bd_high = hn::InterleaveUpper(tag, b, d);
  hn::StoreU(hn::InterleaveLower(tag, ac_low, bd_low), tag, target.row(0));
  hn::StoreU(hn::InterleaveUpper(tag, ac_low, bd_low), tag, target.row(1));
  hn::StoreU(hn::InterleaveLower(tag, ac_high, bd_high), tag, target.row(2));
  hn::StoreU(hn::InterleaveUpper(tag, ac_high, bd_high), tag, target.row(3));
}
#endif

template <typename T>
void transpose(MatrixOf<T> source, int64_t rows, int64_t columns, MatrixOf<T> target) {
  const int64_t square_rows = rows / kSquare<T> * kSquare<T>;
  const int64_t square_columns = columns / kSquare<T> * kSquare<T>;
  for (int64_t row = 0; row < square_rows; row += kSquare<T>) {
    for (int64_t column = 0; column < square_columns; column += kSquare<T>) {
      transpose_square(source.from(row, column), target.from(column, row));
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < square_rows ? square_columns : 0; column < columns; ++column) {
      target.row(column)[row] = source.row(row)[column];
    }
  }
}

}  // namespace keel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
