#include <algorithm>
#include <array>

#include "attention/block_list_arguments.h"
#include "base/argument.h"
#include "base/backend.h"
#include "base/error.h"
#include "base/fault.h"
#include "base/parallel.h"
#include "keel/attention.h"
#include "keel/attention_block_lists.h"

#if KEEL_WITH_CUDA
#include "attention/cuda/block_lists.h"
#endif

namespace keel::attention {
namespace {

constexpr std::string_view kOperator = "BlockMask";
constexpr int64_t kBlocksPerTask = 1 << 16;  // Enough to be worth waking a thread.

ListArguments validate_list(const BlockList& list, BlockState state, const TensorView& states) {
  constexpr std::array kDtypes{DType::kInt32, DType::kInt64};
  const auto integers = [&](std::string_view name, const TensorView& tensor) {
    Argument(kOperator, name, tensor).has_dtype_in(kDtypes).is_on(states.device).is_contiguous();
    return Integers{tensor.data, tensor.dtype == DType::kInt64};
  };
  const Integers counts = integers("block counts", list.counts);
  const Integers columns = integers("block indices", list.columns);
  const auto rows = sizes_of(states).first(states.rank - 1);
  require(std::ranges::equal(sizes_of(list.counts), rows) && list.columns.rank == states.rank &&
              std::ranges::equal(sizes_of(list.columns).first(rows.size()), rows),
          "{}: block counts and indices must have a count and a list for each of {} rows, got "
          "shapes {} and {}",
          kOperator, rows, sizes_of(list.counts), sizes_of(list.columns));
  return {counts, columns, sizes_of(list.columns).back(), static_cast<unsigned char>(state)};
}

void read_on_cpu(const BlockListArguments& lists, const Context& context) {
  const auto report = [](device::FaultKind kind, int64_t value, int64_t size) {
    throw_fault({device::Operator::kBlockMask, kind, value, static_cast<unsigned>(size)});
  };
  const int64_t rows_per_task = ceil_div(kBlocksPerTask, lists.columns);
  parallel_for(context, ceil_div(lists.rows, rows_per_task), [&](int64_t task, int /*worker*/) {
    const int64_t end = std::min<int64_t>((task + 1) * rows_per_task, lists.rows);
    for (int64_t row = task * rows_per_task; row < end; ++row) {
      std::fill_n(lists.states + row * lists.columns, lists.columns, 0);
      lists.mark(lists.partial, row, 0, 1, report);
      lists.mark(lists.full, row, 0, 1, report);
    }
  });
}

}  // namespace

void read_block_lists(const BlockList& partial, const std::optional<BlockList>& full,
                      const TensorView& states, const Context& context) {
  const Argument result(kOperator, "the states", states);
  result.has_dtype(DType::kUInt8).is_contiguous();
  if (states.rank == 0) result.reject("have a dimension for the columns, got none");
  const BlockListArguments lists{
      .partial = validate_list(partial, BlockState::kPartial, states),
      .full = full ? validate_list(*full, BlockState::kFull, states) : ListArguments{},
      .states = static_cast<unsigned char*>(states.data),
      .rows = partial.counts.numel(),
      .columns = result.sizes().back()};
  if (result.is_empty()) return;
  if (states.device.kind == Device::Kind::kCpu) return read_on_cpu(lists, context);
#if KEEL_WITH_CUDA
  cuda::read_block_lists(lists, states.device.index, context);
#else
  reject_without_cuda(kOperator, states.device);
#endif
}

}  // namespace keel::attention
