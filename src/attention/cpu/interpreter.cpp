#include "attention/cpu/interpreter.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "attention/cpu/bound_tensors.h"
#include "base/arithmetic.h"

namespace keel::attention::cpu {
namespace {

// Calls `function` with a zero of the lane's C++ type.
template <typename Function>
auto with_type_of(Lane lane, Function function) {
  if (lane == Lane::kInt32) return function(int32_t{});
  if (lane == Lane::kInt64) return function(int64_t{});
  if (lane == Lane::kDouble) return function(double{});
  return function(float{});
}

Type type_in(Lane lane) {
  if (lane == Lane::kDouble) return Type::kDouble;
  return lane == Lane::kFloat ? Type::kFloat : Type::kInt;
}

template <typename T>
T as(const Scalar& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value.real);
  } else {
    return static_cast<T>(value.integer);
  }
}

Scalar read(Operand values, Lane lane, int row, int column) {
  if (lane == Lane::kFloat) return Scalar::of_float(*values.at<float>(row, column));
  if (lane == Lane::kDouble) return Scalar::of_double(*values.at<double>(row, column));
  if (lane == Lane::kInt64) return Scalar::of_int(*values.at<int64_t>(row, column));
  return Scalar::of_int(*values.at<int32_t>(row, column));
}

template <typename T>
void count_from(int64_t first, int count, T* values) {
  for (int index = 0; index < count; ++index) values[index] = static_cast<T>(first + index);
}

template <typename T>
void spread(const T* keys, T* rows) {
  for (ptrdiff_t key = 0; key < kTile; ++key) {
    std::fill_n(rows + key * kMaxLanes, kMaxLanes, T{keys[key]});
  }
}

Dependence what_changed(const Tile& before, const Tile& after) {
  Dependence changed = kOnBlockState | kOnTile;
  if (before.batch != after.batch) changed |= kOnBatch;
  if (before.head != after.head) changed |= kOnHead;
  if (before.first_query != after.first_query) changed |= kOnQuery;
  if (before.first_key != after.first_key) changed |= kOnKey;
  if (before.first_query - before.first_key != after.first_query - after.first_key) {
    changed |= kOnDistance;
  }
  return changed;
}

}  // namespace

Interpreter::Interpreter(const Routine& routine)
    : routine_(routine), memory_(routine.memory_bytes) {
  memory_.fill(0);
}

void Interpreter::move_to(const Tile& tile, std::span<const TileBounds> bounds) {
  const Dependence changed = what_changed(tile_, tile);
  tile_ = tile;
  for (const int index : routine_.before_scores) {
    const Step& step = routine_.steps[index];
    const bool stale = step.extent == Extent::kPairs || (step.dependence & changed) != 0;
    if (stale || !has_run_) run(step, bounds);
  }
  has_run_ = true;
}

void Interpreter::finish() {
  for (const int index : routine_.after_scores) run(routine_.steps[index], {});
}

void Interpreter::compute_element(int root, int element) const {
  run_body(routine_.result_bodies[root], element);
}

Scalar Interpreter::result_at(int root, int row, int column) const {
  return read(result(root), lane_of(root), row, column);
}

Operand Interpreter::operand(int step) const {
  const Step& source = routine_.steps[step];
  const uint8_t* data = memory_.data() + source.address;
  switch (source.extent) {
    case Extent::kUniform:
      return {data, 0, 0};
    case Extent::kSpreadKeys:
      return {data, kMaxLanes, 0};
    case Extent::kDistances:
      return {data + ptrdiff_t{kDiagonal} * size_of(source.lane), -1};
    case Extent::kPairs:
      return {data, kTile};
    default:
      return {data, 0};
  }
}

// Hoisted values are computed for a whole tile even at an edge, since the next tile may reuse them.
Call Interpreter::call_of(const Step& step) const {
  Call call{.result = memory_.data() + step.address, .operands = {}, .rows = 1, .columns = kTile};
  if (step.extent == Extent::kUniform) call.columns = kMaxLanes;
  if (step.extent == Extent::kDistances) call.columns = 2 * kTile;
  if (step.extent == Extent::kPairs) {
    call.rows = tile_.keys;
    call.columns = static_cast<int>(round_up(tile_.queries, kMaxLanes));
  }
  for (size_t input = 0; input < step.inputs.size(); ++input) {
    call.operands[input] = operand(step.inputs[input]);
    if (step.extent != Extent::kPairs) {
      call.operands[input].data = memory_.data() + routine_.steps[step.inputs[input]].address;
    }
  }
  return call;
}

void Interpreter::run(const Step& step, std::span<const TileBounds> bounds) const {
  const Call call = call_of(step);
  switch (step.kind) {
    case Step::Kind::kElementwise:
      return run_elementwise(step, call);
    case Step::Kind::kLoop:
      return run_loop(step, call);
    case Step::Kind::kOffset:
      return add_offsets(call, routine_.bindings.captures[step.index], step.dim);
    case Step::Kind::kGather:
      return gather(call, routine_.bindings.captures[step.index]);
    case Step::Kind::kSpread:
      return with_type_of(step.lane, [&]<typename T>(T) {
        spread(call.operands[0].at<T>(0, 0), static_cast<T*>(call.result));
      });
    case Step::Kind::kLeaf:
      return with_type_of(step.lane, [&]<typename T>(T) { write_leaf<T>(step, call, bounds); });
  }
}

void Interpreter::run_body(std::span<const int> body, int element) const {
  for (const int index : body) {
    const Step& step = routine_.steps[index];
    if (step.op == Op::kElement) {
      std::fill_n(static_cast<int32_t*>(call_of(step).result), kMaxLanes, element);
    } else {
      run(step, {});
    }
  }
}

void Interpreter::run_loop(const Step& step, Call call) const {
  run_body(step.body, 0);
  std::memcpy(call.result, call.operands[1].data, bytes_of(step));
  call.operands[0].data = call.result;
  for (int element = 1; element < step.index; ++element) {
    run_body(step.body, element);
    run_elementwise(step, call);
  }
}

void Interpreter::run_elementwise(const Step& step, const Call& call) const {
  return step.kernel != nullptr ? step.kernel(call) : evaluate_by_lane(step, call);
}

void Interpreter::evaluate_by_lane(const Step& step, const Call& call) const {
  std::array<Scalar, 3> storage;
  const std::span operands(storage.data(), step.inputs.size());
  const Type type = type_in(step.lane);
  for (int row = 0; row < call.rows; ++row) {
    for (int column = 0; column < call.columns; ++column) {
      for (size_t input = 0; input < operands.size(); ++input) {
        const Lane lane = routine_.steps[step.inputs[input]].lane;
        operands[input] = read(call.operands[input], lane, row, column);
      }
      const Scalar value = evaluate(step.op, type, operands);
      with_type_of(step.lane, [&]<typename T>(T) {
        static_cast<T*>(call.result)[row * kTile + column] = as<T>(value);
      });
    }
  }
}

template <typename T>
void Interpreter::write_leaf(const Step& step, const Call& call,
                             std::span<const TileBounds> bounds) const {
  T* values = static_cast<T*>(call.result);
  const auto fill = [&](auto value) { std::fill_n(values, kMaxLanes, static_cast<T>(value)); };
  switch (step.op) {
    case Op::kConst:
      return fill(as<T>(step.constant));
    case Op::kBatch:
      return fill(tile_.batch);
    case Op::kHead:
      return fill(tile_.head);
    case Op::kSize:
      return fill(routine_.bindings.captures[step.index].sizes[step.dim]);
    case Op::kQuery:
      return count_from(tile_.first_query, kTile, values);
    case Op::kKey:
      return count_from(tile_.first_key, kTile, values);
    case Op::kDistance:
      return count_from(tile_.first_query - tile_.first_key - kDiagonal, 2 * kTile, values);
    case Op::kBlockState:
      return write_block_states(step, values);
    case Op::kLower:
    case Op::kUpper:
      std::ranges::transform(bounds[step.index], values, [&](const Bounds& of_tile) {
        return as<T>(step.op == Op::kLower ? of_tile.lower : of_tile.upper);
      });
      return;
    default:
      return;  // The caller has written the scores.
  }
}

template <typename T>
void Interpreter::write_block_states(const Step& step, T* states) const {
  const BlockMask& mask = *routine_.bindings.block_mask;
  const BlockStates blocks(mask, tile_.batch, tile_.head);
  if (step.extent == Extent::kUniform) {
    const int state =
        blocks.at(tile_.first_query / mask.query_block, tile_.first_key / mask.key_block);
    std::fill_n(states, kMaxLanes, static_cast<T>(state));
    return;
  }
  std::array<int64_t, kTile> query_blocks{};
  for (int column = 0; column < kTile; ++column) {
    query_blocks[column] = (tile_.first_query + column) / mask.query_block;
  }
  for (ptrdiff_t row = 0; row < tile_.keys; ++row) {
    const int64_t key_block = (tile_.first_key + row) / mask.key_block;
    std::ranges::transform(query_blocks, states + row * kTile, [&](int64_t query_block) {
      return static_cast<T>(blocks.at(query_block, key_block));
    });
  }
}

}  // namespace keel::attention::cpu
