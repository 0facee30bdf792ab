#include "attention/cuda/launcher.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"
#include "jit/modules.h"
#include "runtime/tensor_map.h"

namespace keel::attention::cuda {
namespace {

constexpr int kSupportWarps = kSupportThreads / 32;
constexpr int kMostLoopingBlocks = 1 << 16;  // Many waves, yet far from the limits of a grid.

BlockStates block_states(const BlockMask& mask, const Shape& shape) {
  // One past the length is as good as any larger size, and fits in an int.
  BlockStates states{.data = static_cast<unsigned char*>(mask.states.data),
                     .strides = {},
                     .query_block = static_cast<int>(std::min(mask.query_block, shape.queries + 1)),
                     .key_block = static_cast<int>(std::min(mask.key_block, shape.keys + 1))};
  for (int dim = 0; dim < 4; ++dim) {
    states.strides[dim] = mask.states.sizes[dim] == 1 ? 0 : mask.states.strides[dim];
  }
  return states;
}

int64_t granules_of(const Table& table, const Shape& shape) {
  return checked_product({table.per_batch ? shape.batch : 1, table.per_head ? shape.heads : 1,
                          count_phases(table.axis, table.period),
                          table_length(table.axis, ceil_div(shape.queries, table.period),
                                       ceil_div(shape.keys, table.period)) /
                              kGranule});
}

void describe(const TensorView& tensor, long long* words) {
  *words++ = std::bit_cast<int64_t>(tensor.data);
  words = std::copy_n(tensor.sizes.begin(), tensor.rank, words);
  std::copy_n(tensor.strides.begin(), tensor.rank, words);
}

}  // namespace

Launcher::Launcher(SourceOf source_of, const std::shared_ptr<const Program>& program,
                   const Variant& variant, int device, const Context& context)
    : stream_(device, context), kernels_(program_kernels(source_of, program, variant, device)) {}

void* Launcher::allocate(int64_t bytes) const { return stream_.allocate(bytes); }

void* Launcher::allocate_zeros(int64_t bytes) const {
  void* data = allocate(bytes);
  runtime::fill_bytes(data, 0, bytes, stream_);
  return data;
}

TensorView Launcher::readable(const TensorView& tensor) const {
  const TensorView result = writable(tensor);
  if (result.data != tensor.data) copy(tensor, result);
  return result;
}

TensorView Launcher::writable(const TensorView& tensor) const {
  if (tensor.numel() == 0 || runtime::tma_can_address(tensor)) return tensor;
  TensorView contiguous = tensor;
  const int64_t elements = set_contiguous_strides(contiguous);
  contiguous.data = allocate(checked_product({elements, size_of(tensor.dtype)}));
  return contiguous;
}

void Launcher::deliver(const TensorView& written, const TensorView& tensor) const {
  if (written.data != tensor.data) copy(written, tensor);
}

void Launcher::copy(const TensorView& from, const TensorView& to) const {
  CopyArguments arguments{.from = strided(from), .to = strided(to), .sizes = {}};
  std::copy_n(from.sizes.begin(), 4, std::begin(arguments.sizes));
  launch_warps(jit::kernel_of<copy_source>(from.dtype, stream_.device),
               from.numel() / from.sizes[3], &arguments);
}

ProgramArguments Launcher::bind_program(const Shape& shape, std::span<const TensorView> captures,
                                        const std::optional<BlockMask>& blocks) const {
  ProgramArguments arguments{.batch = static_cast<int>(shape.batch),
                             .heads = static_cast<int>(shape.heads),
                             .queries = static_cast<int>(shape.queries),
                             .keys = static_cast<int>(shape.keys),
                             .blocks = blocks ? block_states(*blocks, shape) : BlockStates{},
                             .words = {}};
  const Layout& layout = kernels_->layout;
  for (size_t i = 0; i < captures.size(); ++i) {
    describe(captures[i], &arguments.words[layout.capture_words[i]]);
  }
  if (!layout.has_tables() || shape.queries == 0 || shape.keys == 0) return arguments;

  int64_t most_granules = 0;
  const auto place = [&](const Table& table, int values_per_granule) {
    const int64_t granules = granules_of(table, shape);
    most_granules = std::max(most_granules, granules);
    arguments.words[table.word] = std::bit_cast<int64_t>(
        allocate(checked_product({granules, values_per_granule, table.value_bytes})));
  };
  for (const Table& table : layout.value_tables) place(table, kGranule);
  for (const Table& table : layout.bound_tables) place(table, 2);
  launch_warps(kernels_->fill_tables, most_granules, &arguments);
  return arguments;
}

void Launcher::bind_gradients(const Shape& shape, std::span<const TensorView> gradients,
                              ProgramArguments& arguments) const {
  const Layout& layout = kernels_->layout;
  const int64_t sum_bytes = layout.sums_exactly ? sizeof(device::ExactSum) : sizeof(float);
  for (size_t i = 0; i < gradients.size(); ++i) {
    TensorView sums = gradients[i];
    if (layout.sums_exactly) sums.data = allocate_zeros(checked_product({sums.numel(), sum_bytes}));
    describe(sums, &arguments.words[layout.gradient_words.at(i)]);
  }
  for (const Table& table : layout.sum_tables) {
    if (table.axis == Axis::kMany) continue;
    const int64_t bytes = checked_product({granules_of(table, shape), kGranule, sum_bytes});
    arguments.words[table.word] = std::bit_cast<int64_t>(allocate_zeros(bytes));
  }
}

void Launcher::scatter_sums(const Shape& shape, std::span<const TensorView> gradients,
                            const ProgramArguments& arguments) const {
  if (shape.queries == 0 || shape.keys == 0) return;
  const Layout& layout = kernels_->layout;
  int64_t most_granules = 0;
  for (const Table& table : layout.sum_tables) {
    if (table.axis == Axis::kMany) continue;
    most_granules = std::max(most_granules, granules_of(table, shape));
  }
  launch_warps(kernels_->scatter_sums, most_granules, &arguments);
  if (!layout.sums_exactly) return;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const RoundArguments round{
        .sums = std::bit_cast<const device::ExactSum*>(arguments.words[layout.gradient_words[i]]),
        .gradient = static_cast<float*>(gradients[i].data),
        .count = gradients[i].numel()};
    launch_warps(jit::kernel_of<round_source>(std::monostate{}, stream_.device),
                 ceil_div(round.count, 32), &round);
  }
}

void Launcher::launch(const runtime::Kernel& kernel, const runtime::LaunchShape& shape,
                      const void* arguments) const {
  if (shape.blocks != 0) kernel.launch(shape, stream_, arguments);
}

void Launcher::launch_blocks(const runtime::Kernel& kernel, int64_t tasks,
                             const void* arguments) const {
  launch(kernel, {.blocks = static_cast<unsigned>(tasks), .threads = kSupportThreads}, arguments);
}

void Launcher::launch_warps(const runtime::Kernel& kernel, int64_t tasks,
                            const void* arguments) const {
  launch_blocks(kernel, std::min<int64_t>(ceil_div(tasks, kSupportWarps), kMostLoopingBlocks),
                arguments);
}

DropoutArguments dropout_of(const Problem& problem) {
  if (!problem.dropout || !problem.inputs.dropout) return {};
  return {static_cast<const long long*>(problem.inputs.dropout->seed.data), *problem.dropout};
}

StridedTensor strided(const TensorView& tensor) {
  StridedTensor result{.data = tensor.data, .strides = {}};
  std::copy_n(tensor.strides.begin(), tensor.rank, std::begin(result.strides));
  return result;
}

}  // namespace keel::attention::cuda
