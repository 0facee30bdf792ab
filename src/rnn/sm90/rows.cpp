#include "rnn/sm90/rows.h"

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "rnn/cuda/alignment.h"
#include "rnn/sm90/pack.h"
#include "rnn/sm90/plan.h"

namespace keel::rnn::sm90::rows {
namespace {

template <class PassTensors>
cuda::BiasSums launch(const cuda::Call& call, const PassTensors& tensors, Pass pass,
                      bool sums_biases) {
  const Problem& problem = call.problem;
  const RowsTiling tiling = rows_tiling(problem, pass);
  const Packing packing{tiling.tiles(), tiling.tile_units(), tiling.panels(), tiling.units()};
  const int64_t blocks = ceil_div(problem.batch, kPieceSide);
  const int64_t weight_bytes = packed_bytes(packing, problem, pass);
  const int64_t sum_bytes = sums_biases ? blocks * call.gate_stride * int64_t{sizeof(float)} : 0;
  char* memory = call.stream.allocate<char>(weight_bytes + sum_bytes);
  pack_weights(packing, call, pass, memory);

  const RowsArguments<PassTensors> arguments{
      tensors, memory, sums_biases ? reinterpret_cast<float*>(memory + weight_bytes) : nullptr};
  const bool aligned = cuda::has_aligned_strips(tensors, problem.dtype);
  jit::launch<loop_source>(
      Variant{{pass, problem.cell, problem.dtype, false, kStripWidth, aligned}, tiling.hidden},
      {static_cast<unsigned>(blocks), kRowsThreads, static_cast<unsigned>(tiling.shared_bytes())},
      call.stream, &arguments);
  return {arguments.bias_sums, static_cast<int>(blocks)};
}

}  // namespace

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const cuda::StripVariant& strip = variant.strip;
  const bool is_forward = strip.pass == Pass::kForward;
  return jit::kernel_source(
      is_forward ? "keel_rnn_rows_forward" : "keel_rnn_rows_backward", "rnn/sm90", "rows",
      "kRowsThreads, 1", fmt::format("RowsArguments<{}>", cuda::device_tensors(strip.pass)),
      fmt::format("Rows<{}, RowsTiling{{{}, {}, {}, {}}}>::run", cuda::device_pass(strip),
                  is_forward, size_of(strip.dtype), gates_of(strip.cell), variant.hidden),
      device);
}

void run(const cuda::Call& call, const cuda::ForwardTensors& tensors) {
  launch(call, tensors, Pass::kForward, false);
}

cuda::BiasSums run(const cuda::Call& call, const cuda::BackwardTensors& tensors, bool sums_biases) {
  return launch(call, tensors, Pass::kBackward, sums_biases);
}

}  // namespace keel::rnn::sm90::rows
