// A token's heads are widened into scratch memory, turned there, and rounded on the way out.
#include "rotary/cpu/backend.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/cpu/buffer.h"
#include "base/cpu/targets.h"
#include "base/cpu/work.h"
#include "base/dtype.h"
#include "base/fault.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rotary/cpu/backend.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "base/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::rotary::cpu::HWY_NAMESPACE {
namespace {

using namespace keel::HWY_NAMESPACE;

void turn_head(const Rotation& rotation, const float* cos, const float* sin, float* head) {
  const int64_t pairs = rotation.pairs;
  int64_t pair = 0;
  for (; pair + kLanes <= pairs; pair += kLanes) {
    Floats x = load(head + pair);
    Floats y = load(head + pairs + pair);
    if (rotation.interleaved) hn::LoadInterleaved2(kFloats, head + 2 * pair, x, y);
    const Floats first = hn::NegMulAdd(y, load(sin + pair), hn::Mul(x, load(cos + pair)));
    const Floats second = hn::MulAdd(y, load(cos + pair), hn::Mul(x, load(sin + pair)));
    if (rotation.interleaved) {
      hn::StoreInterleaved2(first, second, kFloats, head + 2 * pair);
    } else {
      store(first, head + pair);
      store(second, head + pairs + pair);
    }
  }
  for (; pair < pairs; ++pair) {
    float& x = head[rotation.interleaved ? 2 * pair : pair];
    float& y = head[rotation.interleaved ? 2 * pair + 1 : pairs + pair];
    const float first = x * cos[pair] - y * sin[pair];
    y = x * sin[pair] + y * cos[pair];
    x = first;
  }
}

void* element_at(const void* data, DType dtype, int64_t index) {
  return const_cast<std::byte*>(static_cast<const std::byte*>(data)) + index * size_of(dtype);
}

void turn_rows(const Problem& problem, Range rows) {
  const Rotation& rotation = problem.rotation;
  const int64_t features = 2 * int64_t{rotation.pairs} + rotation.copied_features;
  const MatrixBuffer<float> heads(rotation.heads, features);
  const MatrixBuffer<float> angles(2, rotation.pairs);
  const auto heads_of = [&](const Features& x, int64_t row) {
    return TensorRows{.data = element_at(x.data, problem.dtype, x.start_of(row, rotation.tokens)),
                      .dtype = problem.dtype,
                      .rows = rotation.heads,
                      .columns = features,
                      .row_stride = x.head_stride,
                      .column_stride = x.feature_stride};
  };
  const auto row_of = [&](const Table& table, int64_t position) {
    void* data = element_at(table.data, problem.table_dtype, position * table.position_stride);
    return single_row(data, problem.table_dtype, rotation.pairs, table.pair_stride);
  };

  for (int64_t row = rows.first; row < rows.end(); ++row) {
    read_rows(heads_of(rotation.from, row), 1, heads.matrix());
    const Position position = rotation.position_of(row);
    if (!position.is_padding && rotation.pairs > 0) {
      read_rows(row_of(rotation.cos, position.value), 1, angles.at(0));
      read_rows(row_of(rotation.sin, position.value), rotation.conjugate ? -1 : 1, angles.at(1));
      for (int head = 0; head < rotation.turned_heads; ++head) {
        turn_head(rotation, angles.at(0).data, angles.at(1).data, heads.at(head).data);
      }
    }
    write_rows(heads.matrix(), 1, heads_of(rotation.to, row));
  }
}

}  // namespace
}  // namespace keel::rotary::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::rotary::cpu {
namespace {

constexpr int64_t kTaskFeatures = 1 << 15;  // Enough to outweigh handing out a task.

}  // namespace

HWY_EXPORT(turn_rows);

void run(const Problem& problem, const Context& context) {
  const Rotation& rotation = problem.rotation;
  for (int index = 0; rotation.cu_seq.exists() && index <= rotation.sequences; ++index) {
    throw_if_any(rotation.check_boundary(index));
  }
  for (int64_t row = 0; row < rotation.rows; ++row) {
    throw_if_any(rotation.check(rotation.position_of(row)));
  }
  const int64_t row_features = int64_t{rotation.heads} * 2 * rotation.pairs + 1;
  parallel_for_parts(context, rotation.rows, ceil_div(kTaskFeatures, row_features),
                     [&](Range rows, int) { HWY_DYNAMIC_DISPATCH(turn_rows)(problem, rows); });
}

}  // namespace keel::rotary::cpu
#endif
