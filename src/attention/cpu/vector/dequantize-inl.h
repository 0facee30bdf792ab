// Float8 keys and values, as float32.
#if defined(KEEL_ATTENTION_DEQUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_ATTENTION_DEQUANTIZE_INL_H
#undef KEEL_ATTENTION_DEQUANTIZE_INL_H
#else
#define KEEL_ATTENTION_DEQUANTIZE_INL_H
#endif

#include "attention/cpu/kernels.h"
#include "base/cpu/float8.h"
#include "base/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

inline void dequantize_rows(const TensorRows& source, float scale, Matrix target) {
  const float* values = float8_format(source.dtype).values.data();
  const int64_t vectorised = vector_columns(source);
  for (int64_t row = 0; row < source.rows && source.columns > 0; ++row) {
    const uint8_t* from = static_cast<const uint8_t*>(source.data) + row * source.row_stride;
    float* to = target.row(row);
    for (int64_t column = 0; column < vectorised; column += kLanes) {
      const auto codes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), from + column);
      const Floats found = hn::GatherIndex(kFloats, values, hn::PromoteTo(kInts, codes));
      store(hn::Mul(found, splat(scale)), to + column);
    }
    for (int64_t column = vectorised; column < source.columns; ++column) {
      to[column] = values[from[column * source.column_stride]] * scale;
    }
  }
}

}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
