#include "attention/cuda/decode.h"

#include <fmt/format.h>

#include <algorithm>

#include "attention/cuda/decode_arguments.h"
#include "attention/cuda/launcher.h"
#include "attention/cuda/limits.h"
#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"

namespace keel::attention::cuda {
namespace {

// Rows are 32-bit in the kernels. Addresses are 64-bit.
constexpr int64_t kMostParts = int64_t{1} << 29;

// A split's start and end cost about as much as this many keys.
constexpr int64_t kFewestKeysInSplit = 128;
// Further waves of blocks even out unequal lengths, which pays only while the splits stay long.
constexpr int64_t kWaves = 4;
constexpr int64_t kKeysInLongSplit = 2048;

// The plain kernel hides its latency only by having many warps.
constexpr int64_t kResidentPlainWarps = 32;

int resident_blocks(int dim) { return dim == kWideHeadDim ? 1 : 2; }

// With three stages at dimension 128, a multiprocessor has 128 KiB or more in flight, several times
// what the memory's latency asks for. The last rings fit every card.
DecodeRings rings_for(int dim, const runtime::DeviceInfo& device) {
  const int room = device.shared_bytes_for_each(resident_blocks(dim));
  for (const DecodeRings rings : {DecodeRings{4, 3}, DecodeRings{4, 2}}) {
    if (rings.shared_bytes(dim) <= room) return rings;
  }
  return {2, 2};
}

int64_t choose_splits(int64_t tasks, int64_t keys, int64_t resident) {
  const int64_t one_wave = std::min(resident / tasks, keys / kFewestKeysInSplit);
  const int64_t several = std::min(kWaves * resident / tasks, keys / kKeysInLongSplit);
  return std::clamp<int64_t>(std::max(one_wave, several), 1, kMostSplits);
}

IndexTensor indices(const std::optional<TensorView>& tensor) {
  if (!tensor) return {};
  return {.data = tensor->data,
          .strides = {tensor->strides[0], tensor->rank > 1 ? tensor->strides[1] : 0},
          .is_wide = tensor->dtype == DType::kInt64};
}

// A cache shared by the batch is read in place too, though TMA could not.
StridedTensor aligned_cache(const Launcher& launcher, TensorView cache) {
  for (int dim = 0; dim < 3; ++dim) {
    if (cache.strides[dim] == 0) cache.sizes[dim] = std::min<int64_t>(cache.sizes[dim], 1);
  }
  StridedTensor result = strided(launcher.readable(cache));
  for (int dim = 0; dim < 3; ++dim) {
    if (cache.sizes[dim] == 1) result.strides[dim] = 0;
  }
  return result;
}

DecodeResults results_of(const Shape& shape, int64_t splits, const Outputs& outputs,
                         const Launcher& launcher) {
  const int64_t parts = splits == 1 ? 0 : checked_product({outputs.lse.numel(), splits});
  return {.output = strided(outputs.output),
          .lse = static_cast<float*>(outputs.lse.data),
          .lse_residual = static_cast<float*>(outputs.lse_residual.data),
          .heads = static_cast<int>(shape.heads),
          .queries = static_cast<int>(shape.queries),
          .value_dim = static_cast<int>(shape.value_dim),
          .splits = static_cast<int>(splits),
          .softmaxes = static_cast<PartialSoftmax*>(
              launcher.allocate(checked_product({parts, sizeof(PartialSoftmax)}))),
          .sums = static_cast<float*>(
              launcher.allocate(checked_product({parts, shape.value_dim, sizeof(float)})))};
}

}  // namespace

std::optional<std::string> why_not_decode(const DecodeProblem& problem,
                                          const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  if (auto reason = why_not_inputs(problem, /*step=*/1, device)) return reason;
  const int64_t parts = checked_product(
      {shape.batch, shape.heads, shape.queries, std::max<int64_t>(problem.splits, 1)});
  if (parts > kMostParts) {
    return fmt::format("batch x heads x queries x splits must be at most {}, got {}", kMostParts,
                       parts);
  }
  return std::nullopt;
}

bool decodes_on_tensor_cores(const DecodeProblem& problem) {
  return problem.inputs.query.dtype != DType::kFloat32 &&
         problem.shape.head_dim % kHeadDimStep == 0 && problem.shape.value_dim % kHeadDimStep == 0;
}

DecodePlan plan_decode(const DecodeProblem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const bool is_plain = !decodes_on_tensor_cores(problem);
  const int dim = padded_head_dim(shape);
  // A task is a warp's in the plain kernel, and a block's in the other.
  const int64_t row_tiles = ceil_div(shape.group() * shape.queries, is_plain ? 1 : kDecodeTile);
  const int64_t tasks = shape.batch * shape.key_heads * row_tiles;
  const int64_t resident =
      device.multiprocessors * (is_plain ? kResidentPlainWarps : resident_blocks(dim));
  const int64_t splits =
      problem.splits != 0 ? problem.splits : choose_splits(tasks, shape.keys, resident);
  const DecodeRings rings = rings_for(dim, device);
  return {
      .variant = {.pass = is_plain ? Pass::kPlainDecode : Pass::kDecode,
                  .dtype = problem.inputs.query.dtype,
                  .head_dim = dim,
                  .blocks = problem.inputs.block_mask ? Blocks::kAnySize : Blocks::kNone},
      .row_tiles = row_tiles,
      .splits = splits,
      .launch = {.blocks = static_cast<unsigned>(
                     ceil_div(tasks * splits, is_plain ? kDecodeThreads / 32 : 1)),
                 .threads = static_cast<unsigned>(is_plain ? kDecodeThreads : rings.threads()),
                 .shared_bytes = static_cast<unsigned>(is_plain ? 0 : rings.shared_bytes(dim))}};
}

void decode(const DecodeProblem& problem, const Outputs& outputs, const Context& context) {
  const Inputs& inputs = problem.inputs;
  const runtime::Stream stream{inputs.query.device.index, context.stream};
  const runtime::DeviceInfo& info = runtime::device_info(stream);
  const DecodePlan plan = plan_decode(problem, info);
  const Launcher launcher(decode_source, problem.program, plan.variant, stream.device, context);

  const auto cache = [&](const TensorView& tensor) {
    return decodes_on_tensor_cores(problem) ? aligned_cache(launcher, tensor) : strided(tensor);
  };
  Shape pairs = problem.shape;
  pairs.queries = problem.positions();
  const DecodeArguments arguments{
      .query = strided(inputs.query),
      .key = cache(inputs.key),
      .value = cache(inputs.value),
      .lengths = indices(problem.keys.lengths),
      .page_table = indices(problem.keys.page_table),
      .pages = static_cast<unsigned>(inputs.key.sizes[0]),
      .page_size = static_cast<int>(inputs.key.sizes[2]),
      .key_heads = static_cast<int>(pairs.key_heads),
      .group = static_cast<int>(pairs.group()),
      .row_tiles = static_cast<int>(plan.row_tiles),
      .head_dim = static_cast<int>(pairs.head_dim),
      .scale = inputs.scale,
      .results = results_of(problem.shape, plan.splits, outputs, launcher),
      .program = launcher.bind_program(pairs, inputs.modification.captures, inputs.block_mask)};
  launcher.launch(launcher.kernels().pass, plan.launch, &arguments);
  if (plan.splits == 1) return;
  jit::launch<merge_source>(inputs.query.dtype,
                            {.blocks = static_cast<unsigned>(outputs.lse.numel()),
                             .threads = kDecodeThreads,
                             .starts_early = info.overlaps_kernels()},
                            stream, &arguments.results);
}

jit::Source decode_source(const Program& program, const Variant& variant,
                          const runtime::DeviceInfo& device) {
  const char* name = kernel_name(variant.pass);
  const std::string types = element_and_size(variant);
  const auto unit = [&](const char* header, const std::string& bounds, const std::string& decoder) {
    const std::string kernel =
        jit::entry_point(name, bounds, "DecodeArguments", decoder + "(arguments).run()");
    return jit::unit(name, "attention/cuda", header, program_text(program, variant) + kernel,
                     device);
  };
  if (variant.pass == Pass::kPlainDecode) {
    return unit("plain_decode", "kDecodeThreads", fmt::format("PlainDecoder<{}, Rendered>", types));
  }
  const DecodeRings rings = rings_for(variant.head_dim, device);
  return unit("decode", fmt::format("{}, 1", rings.threads()),
              fmt::format("Decoder<{}, DecodeRings{{{}, {}}}, Rendered>", types, rings.warps,
                          rings.stages));
}

jit::Source merge_source(DType dtype, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_merge", "attention/cuda", "decode_merge",
                            "kDecodeThreads", "DecodeResults",
                            fmt::format("merge_splits<{}>", jit::device_type(dtype)), device);
}

}  // namespace keel::attention::cuda
