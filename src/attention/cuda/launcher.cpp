#include "attention/cuda/launcher.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "attention/cuda/work_list.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"
#include "jit/modules.h"
#include "runtime/tensor_map.h"

namespace keel::attention::cuda {
namespace {

constexpr int kSupportWarps = kSupportThreads / 32;
constexpr int kMostLoopingBlocks = 1 << 16;  // Many waves, yet far from the limits of a grid.

// Up to this length, a search looks at every tile in less time than coarse bounds take to make.
constexpr int kLongestPlainSearch = 16384;

// One past the length is as good as any larger size, and fits in an int.
int block_size(int64_t size, int64_t length) {
  return static_cast<int>(std::min(size, length + 1));
}

BlockStates block_states(const BlockMask& mask, const Shape& shape) {
  BlockStates states{.data = static_cast<unsigned char*>(mask.states.data),
                     .strides = {},
                     .query_block = block_size(mask.query_block, shape.queries),
                     .key_block = block_size(mask.key_block, shape.keys)};
  for (int dim = 0; dim < 4; ++dim) {
    states.strides[dim] = mask.states.sizes[dim] == 1 ? 0 : mask.states.strides[dim];
  }
  return states;
}

// Lays out the coarse copy of the block mask, and returns how many states it has.
int64_t lay_out_coarse_blocks(ProgramArguments& arguments) {
  const BlockStates& fine = arguments.blocks;
  BlockStates& coarse = arguments.coarse_blocks;
  coarse.query_block = block_size(int64_t{fine.query_block} * kCoarsening, arguments.queries);
  coarse.key_block = block_size(int64_t{fine.key_block} * kCoarsening, arguments.keys);
  const std::array<int64_t, 4> sizes{
      fine.strides[0] == 0 ? 1 : arguments.batch, fine.strides[1] == 0 ? 1 : arguments.heads,
      ceil_div(arguments.queries, coarse.query_block), ceil_div(arguments.keys, coarse.key_block)};
  int64_t count = 1;
  for (int dim = 3; dim >= 0; --dim) {
    coarse.strides[dim] = sizes[dim] == 1 ? 0 : count;
    count *= sizes[dim];
  }
  return count;
}

int64_t granules_of(const Table& table, const ProgramArguments& p) {
  const int64_t heads = table.per_head ? p.heads : 1;
  if (table.is_packed) {
    return heads * table_start(table.axis, p.batch, p.queries, p.sequences.key_slots) / kGranule;
  }
  const int64_t length =
      table_length(table.axis, ceil_div(p.queries, table.period), ceil_div(p.keys, table.period));
  return checked_product({table.per_batch ? p.batch : 1, heads,
                          count_phases(table.axis, table.period), length / kGranule});
}

// Without any, the captures may be empty, and so nothing may read them.
bool has_pairs(const ProgramArguments& p) { return p.batch > 0 && p.queries > 0 && p.keys > 0; }

void describe(const TensorView& tensor, long long* words) {
  *words++ = std::bit_cast<int64_t>(tensor.data);
  words = std::copy_n(tensor.sizes.begin(), tensor.rank, words);
  std::copy_n(tensor.strides.begin(), tensor.rank, words);
}

DropoutArguments dropout_of(const Problem& problem) {
  if (!problem.dropout || !problem.inputs.dropout) return {};
  return {static_cast<const long long*>(problem.inputs.dropout->seed.data), *problem.dropout};
}

}  // namespace

Launcher::Launcher(SourceOf source_of, const std::shared_ptr<const Program>& program,
                   const Variant& variant, const runtime::CallStream& stream)
    : stream_(stream), kernels_(program_kernels(source_of, program, variant, stream.device)) {}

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
  const int chunk = chunk_elements(tensor.dtype);
  const bool is_usable = tensor.sizes[3] % chunk == 0 && runtime::tma_can_address(tensor);
  if (tensor.numel() == 0 || is_usable) return tensor;
  TensorView padded = tensor;
  padded.sizes[3] = round_up(tensor.sizes[3], chunk);
  const int64_t elements = set_contiguous_strides(padded);
  padded.data = allocate(checked_product({elements, size_of(tensor.dtype)}));
  return padded;
}

void Launcher::deliver(const TensorView& written, const TensorView& tensor) const {
  if (written.data != tensor.data) copy(written, tensor);
}

void Launcher::copy(const TensorView& from, const TensorView& to) const {
  CopyArguments arguments{.from = strided(from),
                          .to = strided(to),
                          .sizes = {},
                          .from_columns = static_cast<int>(from.sizes[3])};
  std::copy_n(to.sizes.begin(), 4, std::begin(arguments.sizes));
  const DType bits = is_float8(from.dtype) ? DType::kUInt8 : from.dtype;
  launch_warps(jit::kernel_of<copy_source>(bits, stream_.device), to.numel() / to.sizes[3],
               &arguments);
}

ProgramArguments Launcher::bind_program(const Shape& pairs, std::span<const TensorView> captures,
                                        const std::optional<BlockMask>& blocks,
                                        const SequenceArguments& sequences) const {
  ProgramArguments arguments{.batch = static_cast<int>(pairs.batch),
                             .heads = static_cast<int>(pairs.heads),
                             .queries = static_cast<int>(pairs.queries),
                             .keys = static_cast<int>(pairs.keys),
                             .has_coarse_bounds = false,
                             .blocks = blocks ? block_states(*blocks, pairs) : BlockStates{},
                             .coarse_blocks = {},
                             .sequences = sequences,
                             .words = {}};
  for (size_t i = 0; i < captures.size(); ++i) {
    describe(captures[i], &arguments.words[kernels_->layout.capture_words[i]]);
  }
  if (has_pairs(arguments)) fill_tables(arguments);
  return arguments;
}

void Launcher::fill_tables(ProgramArguments& arguments) const {
  const Layout& layout = kernels_->layout;
  arguments.has_coarse_bounds =
      layout.is_searched && std::max(arguments.queries, arguments.keys) > kLongestPlainSearch;
  int64_t most_granules = 0;
  int64_t most_coarse_tasks = 0;
  const auto place = [&](const Table& table, int64_t values) {
    arguments.words[table.word] =
        std::bit_cast<int64_t>(allocate(checked_product({values, table.value_bytes})));
  };
  for (const Table& table : layout.value_tables) {
    const int64_t granules = granules_of(table, arguments);
    most_granules = std::max(most_granules, granules);
    place(table, granules * kGranule);
  }
  for (const Table& table : layout.bound_tables) {
    const int64_t granules = granules_of(table, arguments);
    require(std::in_range<int32_t>(granules),
            "flex_attention: a table of bounds must have fewer than 2^31 entries, got {}",
            granules);
    const int64_t coarse = ceil_div(granules, kCoarsening);
    const int64_t coarsest = ceil_div(coarse, kCoarsening);
    most_granules = std::max(most_granules, granules);
    most_coarse_tasks = std::max(most_coarse_tasks, coarsest);
    place(table, 2 * (granules + coarse + coarsest));
  }
  launch_warps(kernels_->fill_tables, most_granules, &arguments);

  if (!arguments.has_coarse_bounds) return;
  if (arguments.blocks.data != nullptr) {
    const int64_t squares = lay_out_coarse_blocks(arguments);
    arguments.coarse_blocks.data = static_cast<unsigned char*>(allocate(squares));
    most_coarse_tasks = std::max(most_coarse_tasks, squares);
  }
  launch_warps(kernels_->coarsen, most_coarse_tasks, &arguments);
}

CallArguments Launcher::bind_call(const Problem& problem, std::span<WorkList> lists) const {
  const Inputs& inputs = problem.inputs;
  const SequenceArguments sequences = bind_sequences(problem, lists, stream_);
  Shape pairs = problem.shape;
  pairs.batch = problem.sequences();
  return {
      .scale = inputs.scale,
      .group = static_cast<int>(pairs.group()),
      .schedule = lists.front().schedule,
      .dropout = dropout_of(problem),
      .program = bind_program(pairs, inputs.modification.captures, inputs.block_mask, sequences)};
}

void Launcher::bind_gradients(std::span<const TensorView> gradients,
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
    const int64_t bytes = checked_product({granules_of(table, arguments), kGranule, sum_bytes});
    arguments.words[table.word] = std::bit_cast<int64_t>(allocate_zeros(bytes));
  }
}

void Launcher::scatter_sums(std::span<const TensorView> gradients,
                            const ProgramArguments& arguments) const {
  if (!has_pairs(arguments)) return;
  const Layout& layout = kernels_->layout;
  int64_t most_granules = 0;
  for (const Table& table : layout.sum_tables) {
    if (table.axis == Axis::kMany) continue;
    most_granules = std::max(most_granules, granules_of(table, arguments));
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

StridedTensor strided(const TensorView& tensor) {
  StridedTensor result{.data = tensor.data, .strides = {}};
  std::copy_n(tensor.strides.begin(), tensor.rank, std::begin(result.strides));
  return result;
}

Matrices matrices_of(const TensorView& tensor) {
  const int chunk = chunk_elements(tensor.dtype);
  bool aligned = is_aligned_to(int64_t{chunk} * size_of(tensor.dtype), tensor.data) &&
                 tensor.sizes[3] % chunk == 0 && tensor.strides[3] == 1;
  for (int dim = 0; dim < 3; ++dim) {
    aligned &= tensor.sizes[dim] == 1 || tensor.strides[dim] % chunk == 0;
  }
  return {.tensor = strided(tensor),
          .columns = static_cast<int>(tensor.sizes[3]),
          .has_aligned_rows = aligned};
}

Totals totals_of(const Outputs& outputs) {
  return {.lse = static_cast<float*>(outputs.lse.data),
          .lse_residual = static_cast<float*>(outputs.lse_residual.data),
          .max_scores = static_cast<float*>(data_of(outputs.max_scores))};
}

Saved saved_of(const Outputs& saved, const Gradients& gradients, const TensorView& output,
               const TensorView& d_output) {
  return {.output = matrices_of(output),
          .d_output = matrices_of(d_output),
          .d_lse = gradients.lse ? strided(*gradients.lse) : StridedTensor{},
          .lse = static_cast<const float*>(saved.lse.data),
          .lse_residual = static_cast<const float*>(saved.lse_residual.data)};
}

}  // namespace keel::attention::cuda
