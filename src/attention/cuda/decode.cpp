#include "attention/cuda/decode.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/cuda/decode_arguments.h"
#include "attention/cuda/launcher.h"
#include "attention/cuda/limits.h"
#include "attention/cuda/work_list.h"
#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/tensor_map.h"

namespace keel::attention::cuda {
namespace {

// Rows are 32-bit in the kernels. Addresses are 64-bit.
constexpr int64_t kMostParts = int64_t{1} << 29;

// A split's start and end cost about as much as this many keys.
constexpr int64_t kFewestKeysInSplit = 128;
// Further waves of blocks even out unequal lengths, which pays only while the splits stay long
// and the last wave is no emptier.
constexpr int64_t kWaves = 4;
constexpr int64_t kKeysInLongSplit = 2048;

// What the merge reads at once. At 8 key heads, two rounds of many take two splits from each
// multiprocessor. Calls with few splits have many rows, and need the registers for more blocks.
constexpr int kManySplits = 18;
constexpr int kFewSplits = 4;

// The plain kernel hides its latency only by having many warps.
constexpr int kResidentPlainWarps = 32;

constexpr int kWidthStep = 64;  // A line of the cache.

// A sequence reads its keys again for each tile of rows, so with more the tiles do better.
constexpr int64_t kMostPackedRows = int64_t{4} * kDecodeTile;

// Float8 takes as many instructions for half the bytes, so it needs more warps to keep up.
int resident_blocks(const Operands& operands) {
  if (operands.qk_width + operands.value_width > 256) return 1;
  return is_float8(operands.cache_dtype) ? 3 : 2;
}

int shared_bytes(DecodeRings rings, const Operands& operands) {
  return rings.shared_bytes(operands.qk_width, operands.value_width, size_of(operands.cache_dtype));
}

// With three stages at dimension 128, a multiprocessor has 128 KiB or more in flight, several times
// what the memory's latency asks for. Float8 has up to twice the stages. The smallest rings fit
// every card.
DecodeRings rings_for(const Operands& operands, const runtime::DeviceInfo& device) {
  const int room = device.shared_bytes_for_each(resident_blocks(operands));
  const int more = is_float8(operands.cache_dtype) ? 2 : 1;
  for (const DecodeRings rings :
       {DecodeRings{4, 3 * more}, DecodeRings{4, 2 * more}, DecodeRings{2, 2 * more}}) {
    if (shared_bytes(rings, operands) <= room) return rings;
  }
  return {1, 2 * more};
}

// Whether the values are the first columns of the keys, and wide enough to be worth a kernel.
bool is_latent(const Problem& problem) {
  const TensorView& key = problem.inputs.key;
  const TensorView& value = problem.inputs.value;
  const Shape& shape = problem.shape;
  return value.data != nullptr && value.data == key.data && value.strides == key.strides &&
         !is_float8(key.dtype) && shape.value_dim > kWidestSums / 2 &&
         shape.value_dim <= shape.head_dim && !problem.is_packed();
}

Pass pass_for(const Problem& problem, const runtime::DeviceInfo& device) {
  if (!decodes_on_tensor_cores(problem)) return Pass::kPlainDecode;
  return device.is_hopper() && is_latent(problem) ? Pass::kLatentDecode : Pass::kDecode;
}

// The plain kernel and the latent one take all the columns at once.
Operands decode_operands(const Problem& problem, Pass pass) {
  const bool is_plain = pass == Pass::kPlainDecode;
  const Shape& shape = problem.shape;
  Operands operands = forward_operands(problem, /*step=*/1);
  if (is_plain) {
    operands.qk_width = operands.value_width =
        static_cast<int>(std::max(shape.head_dim, shape.value_dim));
  } else if (pass == Pass::kLatentDecode) {
    // Each half of the values is whole panels.
    operands.value_width = static_cast<int>(round_up(shape.value_dim, int64_t{2} * kWidthStep));
    operands.qk_width = std::max(operands.qk_width, operands.value_width);
  }
  // Above the narrowest, a staged row is whole lines.
  const int line = is_float8(operands.cache_dtype) && !is_plain ? 2 * kWidthStep : kWidthStep;
  for (int* width : {&operands.qk_width, &operands.value_width}) {
    *width = static_cast<int>(round_up(*width, *width <= kWidthStep ? kWidthStep : line));
  }
  return operands;
}

// A task is a warp's in the plain kernel, and a block's in the others.
struct TaskShape {
  int rows;
  int in_block;
  int resident;  // On a multiprocessor.
  int threads;   // These two are of a block.
  int shared_bytes;
};

TaskShape task_shape(Pass pass, const Operands& operands, const runtime::DeviceInfo& device) {
  if (pass == Pass::kPlainDecode)
    return {1, kDecodeThreads / 32, kResidentPlainWarps, kDecodeThreads, 0};
  if (pass == Pass::kLatentDecode) return {kLatentTile, 1, 1, kLatentThreads, kLatentSharedBytes};
  const DecodeRings rings = rings_for(operands, device);
  return {kDecodeTile, 1, resident_blocks(operands), rings.threads(),
          shared_bytes(rings, operands)};
}

int64_t choose_splits(int64_t tasks, int64_t keys, int64_t resident) {
  const int64_t one_wave = std::min(resident / tasks, keys / kFewestKeysInSplit);
  const auto fill = [&](int64_t splits) {
    const int64_t blocks = tasks * splits;
    return static_cast<double>(blocks) / static_cast<double>(round_up(blocks, resident));
  };
  int64_t best = std::max<int64_t>(one_wave, 1);
  for (int64_t waves = 2; waves <= kWaves; ++waves) {
    const int64_t splits = std::min(waves * resident / tasks, keys / kKeysInLongSplit);
    if (splits > best && fill(splits) >= fill(best)) best = splits;
  }
  return std::min<int64_t>(best, kMostSplits);
}

// A cache shared by the batch is read in place too, though TMA could not.
TensorView aligned_cache(const Launcher& launcher, TensorView cache) {
  for (int dim = 0; dim < 3; ++dim) {
    if (cache.strides[dim] == 0) cache.sizes[dim] = std::min<int64_t>(cache.sizes[dim], 1);
  }
  cache = launcher.readable(cache);
  for (int dim = 0; dim < 3; ++dim) {
    if (cache.sizes[dim] == 1) cache.strides[dim] = 0;
  }
  return cache;
}

// Packed sequences all lie in batch 0.
StridedTensor by_sequence(const TensorView& tensor, const Problem& problem) {
  StridedTensor result = strided(tensor);
  if (problem.is_packed()) result.strides[0] = 0;
  return result;
}

DecodeResults results_of(const Problem& problem, const DecodePlan& plan, const Outputs& outputs,
                         const SequenceArguments& sequences, const Launcher& launcher) {
  const Shape& shape = problem.shape;
  const int64_t parts =
      plan.splits == 1
          ? 0
          : checked_product({problem.sequences(), shape.heads, plan.queries, plan.splits});
  const int64_t columns = std::min<int64_t>(shape.value_dim, plan.variant.operands.value_width);
  return {.output = {},
          .lse = static_cast<float*>(outputs.lse.data),
          .lse_residual = static_cast<float*>(outputs.lse_residual.data),
          .lse_strides = {problem.is_packed() ? 0 : shape.heads * shape.queries, shape.queries},
          .sequences = sequences.packed,
          .heads = static_cast<int>(shape.heads),
          .queries = static_cast<int>(plan.queries),
          .value_dim = 0,
          .splits = static_cast<int>(plan.splits),
          .softmaxes = static_cast<PartialSoftmax*>(
              launcher.allocate(checked_product({parts, sizeof(PartialSoftmax)}))),
          .sums = static_cast<float*>(
              launcher.allocate(checked_product({parts, columns, sizeof(float)})))};
}

LatentArguments with_key_map(const DecodeArguments& arguments, const Problem& problem) {
  const TensorView& key = problem.inputs.key;
  const int64_t rows = problem.keys.page_table ? std::gcd(key.sizes[2], kLatentTile) : kLatentTile;
  if (key.numel() == 0 || rows < kFewestLatentBoxRows || !runtime::tma_can_address(key)) {
    return {{}, 0, arguments};
  }
  const std::array<uint32_t, 4> box{1, 1, static_cast<uint32_t>(rows), kWidthStep};
  return {runtime::make_tensor_map(key, box), static_cast<int>(rows), arguments};
}

jit::Source source_that_merges(int at_once, DType dtype, const runtime::DeviceInfo& device) {
  return jit::kernel_source(
      "keel_attention_merge", "attention/cuda", "decode_merge", "kDecodeThreads", "DecodeResults",
      fmt::format("merge_splits<{}, {}>", jit::device_type(dtype), at_once), device);
}

jit::Source short_merge_source(DType dtype, const runtime::DeviceInfo& device) {
  return source_that_merges(kFewSplits, dtype, device);
}

void launch_decode(const DecodeProblem& problem, const Outputs& outputs,
                   const SequenceArguments& sequences, const runtime::CallStream& stream) {
  const Inputs& inputs = problem.inputs;
  const DecodePlan plan = plan_decode(problem, stream.info());
  const Launcher launcher(decode_source, problem.program, plan.variant, stream);

  const auto cache = [&](const TensorView& tensor) {
    return decodes_on_tensor_cores(problem) ? aligned_cache(launcher, tensor) : tensor;
  };
  Shape pairs = problem.shape;
  pairs.batch = problem.sequences();
  pairs.queries = problem.positions();
  // The latent kernel copies its queries in whole chunks, and finds the values in the keys.
  const bool reads_latent = plan.variant.pass == Pass::kLatentDecode;
  const TensorView query = reads_latent ? launcher.readable(inputs.query) : inputs.query;
  const TensorView value = reads_latent ? inputs.value : cache(inputs.value);
  DecodeArguments arguments{.query = by_sequence(query, problem),
                            .key = strided(cache(inputs.key)),
                            .value = {},
                            .lengths = indices(problem.keys.lengths),
                            .key_heads = static_cast<int>(pairs.key_heads),
                            .group = static_cast<int>(pairs.group()),
                            .row_tiles = static_cast<int>(plan.row_tiles),
                            .head_dim = static_cast<int>(pairs.head_dim),
                            .scale = inputs.scale,
                            .reads_query = reads(*problem.program, kOnQuery | kOnDistance),
                            .results = results_of(problem, plan, outputs, sequences, launcher),
                            .program = launcher.bind_program(pairs, inputs.modification.captures,
                                                             inputs.block_mask, sequences)};
  const runtime::LaunchShape merging{
      .blocks = static_cast<unsigned>(pairs.batch * pairs.heads *
                                      (problem.is_packed() ? 1 : plan.queries)),
      .threads = kDecodeThreads,
      .starts_early = stream.info().overlaps_kernels()};

  const int width = plan.variant.operands.value_width;
  for (int64_t first = 0; first < pairs.value_dim; first += width) {
    const TensorView output = columns_of(outputs.output, first, width);
    arguments.value = strided(columns_of(value, first, width));
    arguments.results.output = by_sequence(output, problem);
    arguments.results.value_dim = static_cast<int>(output.sizes[3]);
    if (reads_latent) {
      const LatentArguments latent = with_key_map(arguments, problem);
      launcher.launch(launcher.kernels().pass, plan.launch, &latent);
    } else {
      launcher.launch(launcher.kernels().pass, plan.launch, &arguments);
    }
    if (plan.splits == 1) continue;
    const auto merge = plan.splits <= kFewSplits ? jit::launch<short_merge_source, DType>
                                                 : jit::launch<merge_source, DType>;
    merge(inputs.query.dtype, merging, stream, &arguments.results);
  }
}

}  // namespace

std::optional<std::string> why_not_decode(const DecodeProblem& problem,
                                          const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  if (auto reason = why_not_inputs(problem, device, kMostDecodedKeyDim)) return reason;
  const int64_t parts = checked_product(
      {shape.batch, shape.heads, shape.queries, std::max<int64_t>(problem.splits, 1)});
  if (parts > kMostParts) {
    return fmt::format("batch x heads x queries x splits must be at most {}, got {}", kMostParts,
                       parts);
  }
  return std::nullopt;
}

bool decodes_on_tensor_cores(const Problem& problem) {
  const int chunk = chunk_elements(problem.inputs.key.dtype);
  return problem.inputs.query.dtype != DType::kFloat32 && problem.shape.head_dim % chunk == 0 &&
         problem.shape.value_dim % chunk == 0;
}

DecodePlan plan_decode(const DecodeProblem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const Pass pass = pass_for(problem, device);
  const Operands operands = decode_operands(problem, pass);
  const TaskShape task = task_shape(pass, operands, device);
  const int64_t queries = problem.is_packed() ? most_decoded_queries(problem) : shape.queries;
  const auto row_tiles = [&](int64_t count) { return ceil_div(shape.group() * count, task.rows); };
  const int64_t slices = problem.sequences() * shape.key_heads;
  // Most of the packed sequences that are decoded have one query.
  const int64_t busy = slices * row_tiles(problem.is_packed() ? 1 : queries);
  const int64_t splits =
      problem.splits != 0
          ? problem.splits
          : choose_splits(busy, shape.keys, int64_t{device.multiprocessors} * task.resident);
  return {.variant = {.pass = pass,
                      .operands = operands,
                      .blocks = problem.inputs.block_mask ? Blocks::kAnySize : Blocks::kNone,
                      .packed = problem.is_packed(),
                      .paged = problem.keys.page_table.has_value()},
          .queries = queries,
          .row_tiles = row_tiles(queries),
          .splits = splits,
          .launch = {.blocks = static_cast<unsigned>(
                         ceil_div(slices * row_tiles(queries) * splits, task.in_block)),
                     .threads = static_cast<unsigned>(task.threads),
                     .shared_bytes = static_cast<unsigned>(task.shared_bytes)}};
}

void decode(const DecodeProblem& problem, const Outputs& outputs, const Context& context) {
  const runtime::CallStream stream(problem.inputs.query.device.index, context);
  launch_decode(problem, outputs, bind_sequences(problem, {}, stream), stream);
}

int most_decoded_queries(const Problem& problem) {
  const Shape& shape = problem.shape;
  // Without a cache, a sequence has about as many keys as queries.
  const bool has_cache =
      problem.keys.page_table || problem.keys.lengths || shape.keys > 2 * shape.queries;
  if (!problem.is_packed() || problem.sequences() == 0 || !has_cache ||
      !decodes_on_tensor_cores(problem) || !suits_decoding_kernels(problem)) {
    return 0;
  }
  return static_cast<int>(
      std::clamp<int64_t>(kMostPackedRows / shape.group(), 1, kMostDecodedQueries));
}

void decode_short_sequences(const Problem& problem, const Outputs& outputs, const WorkList& list,
                            const SequenceArguments& sequences, const runtime::CallStream& stream) {
  if (list.most_decoded > 0) launch_decode({problem}, outputs, sequences, stream);
}

jit::Source decode_source(const Program& program, const Variant& variant,
                          const runtime::DeviceInfo& device) {
  const char* name = kernel_name(variant.pass);
  const std::string types = operands_of(variant);
  const char* arguments =
      variant.pass == Pass::kLatentDecode ? "LatentArguments" : "DecodeArguments";
  const auto unit = [&](const char* folder, const char* header, const std::string& bounds,
                        const std::string& decoder) {
    const std::string kernel =
        jit::entry_point(name, bounds, arguments, decoder + "(arguments).run()");
    return jit::unit(name, folder, header, program_text(program, variant) + kernel, device);
  };
  if (variant.pass == Pass::kPlainDecode) {
    return unit("attention/cuda", "plain_decode", "kDecodeThreads",
                fmt::format("PlainDecoder<{}, Rendered>", types));
  }
  if (variant.pass == Pass::kLatentDecode) {
    return unit("attention/sm90", "latent_decode", "kLatentThreads, 1",
                fmt::format("LatentDecoder<{}, Rendered>", types));
  }
  const DecodeRings rings = rings_for(variant.operands, device);
  return unit("attention/cuda", "decode", fmt::format("{}, 1", rings.threads()),
              fmt::format("Decoder<{}, DecodeRings{{{}, {}}}, Rendered>", types, rings.warps,
                          rings.stages));
}

jit::Source merge_source(DType dtype, const runtime::DeviceInfo& device) {
  return source_that_merges(kManySplits, dtype, device);
}

}  // namespace keel::attention::cuda
