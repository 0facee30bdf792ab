#include "attention/sm90/eight_bit.h"

#include <array>

#include "attention/cuda/source.h"
#include "attention/cuda/work_list.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "jit/spelling.h"

namespace keel::attention::sm90 {
namespace {

constexpr int kSpareTiles = 64;   // For packed sequences, beyond one for each tile's worth of keys.
constexpr int kWidestKeys = 256;  // Shared memory holds no wider queries beside their codes.
constexpr int kWidestValues = 128;  // Registers hold the output's sums and those of a tile.

jit::Source quantizing_source(std::string_view operand, const Variant& variant,
                              const runtime::DeviceInfo& device) {
  const std::string name = fmt::format("keel_attention_quantize_{}", operand);
  const std::string call =
      fmt::format("Quantizer<{}, {}, {}>(arguments, blockIdx.x).quantize_{}()",
                  operands_of(variant), variant.packed, variant.period, operand);
  // So many blocks keep enough loads in flight, and leave a thread the registers for its strip.
  const int blocks = variant.operands.qk_width > 128 ? 1 : variant.packed ? 2 : 3;
  const std::string bounds = fmt::format("kQuantizingThreads, {}", blocks);
  return jit::unit(name, "attention/sm90", "quantize",
                   jit::entry_point(name, bounds, "QuantizingArguments", call), device);
}

}  // namespace

bool runs_in_8_bits(const Problem& problem) {
  const Inputs& inputs = problem.inputs;
  if (!inputs.eight_bit) return false;
  // There must be room for the codes of all the pages that a block table could name, and for a
  // whole tile of each packed sequence. Either can be far more than the keys themselves take.
  const bool has_few_tiles = !problem.keys.page_table &&
                             (!problem.is_packed() ||
                              problem.sequences() <= problem.shape.keys / kCodedKeys + kSpareTiles);
  return has_few_tiles && size_of(inputs.key.dtype) == 2 && !problem.dropout &&
         problem.shape.head_dim <= kWidestKeys && problem.shape.value_dim <= kWidestValues;
}

Codes::Codes(const Problem& problem, const Plan& plan, const Launcher& launcher,
             const runtime::CallStream& stream)
    : stream_(stream),
      variant_{.operands = plan.variant.operands,
               .packed = plan.variant.packed,
               .period = plan.variant.period},
      most_decoded_(plan.work.most_decoded) {
  // Nothing is streamed past a tile, so L2 sets no order.
  std::array lists{plan.work, plan_work_list(problem, /*holds_keys=*/true, plan.tiles,
                                             /*row_bytes=*/1, stream.info())};
  call_ = launcher.bind_call(problem, lists);
  tiles_ = lists[1];

  const auto allocate = [&](int64_t tile_bytes) -> StridedTensor {
    const int64_t head_bytes = tiles_.schedule.tiles * tile_bytes;
    return {stream.allocate(checked_product({tiles_.schedule.slices, head_bytes})),
            {problem.shape.key_heads * head_bytes, head_bytes, tile_bytes, 1}};
  };
  keys_ = allocate(bytes_of_key_codes(variant_.operands.qk_width));
  values_ = allocate(bytes_of_value_codes(variant_.operands.value_width));
}

MappedPool Codes::quantize_keys(const TensorView& key) const {
  return quantize(jit::kernel_of<key_quantizing_source>(variant_, stream_.device), key,
                  variant_.operands.qk_width, keys_);
}

MappedPool Codes::quantize_values(const TensorView& value) const {
  return quantize(jit::kernel_of<value_quantizing_source>(variant_, stream_.device), value,
                  variant_.operands.value_width, values_);
}

MappedPool Codes::quantize(const runtime::Kernel& kernel, const TensorView& from, int width,
                           const StridedTensor& to) const {
  QuantizingArguments arguments{matrices_of(from), to, most_decoded_, call_};
  arguments.call.schedule = tiles_.schedule;
  // A block holds a tile of codes, and its rows in whole panels of 64 columns.
  const int64_t bytes = to.strides[2] + kCodedKeys * round_up(width, 64) * size_of(from.dtype);
  const runtime::LaunchShape shape{.blocks = count_items(tiles_),
                                   .threads = kQuantizingThreads,
                                   .shared_bytes = static_cast<unsigned>(bytes)};
  if (from.numel() > 0) kernel.launch(shape, stream_, &arguments);
  return {{{}, {to, width, true}}, 0, 0};
}

jit::Source key_quantizing_source(const Variant& variant, const runtime::DeviceInfo& device) {
  return quantizing_source("keys", variant, device);
}

jit::Source value_quantizing_source(const Variant& variant, const runtime::DeviceInfo& device) {
  return quantizing_source("values", variant, device);
}

}  // namespace keel::attention::sm90
