#include "attention/cuda/marked_rows.h"

#include "attention/cuda/launcher.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/fault_log.h"

namespace keel::attention::cuda {

void spoil_marked_rows(const Problem& problem, const TensorView& marks, const Outputs& outputs,
                       const Context& context) {
  const runtime::CallStream stream(marks.device.index, context);
  const MarkedRowsArguments arguments{.marks = static_cast<const float*>(marks.data),
                                      .rows = marks.numel(),
                                      .heads = static_cast<int>(problem.shape.heads),
                                      .queries = static_cast<int>(problem.shape.queries),
                                      .output = matrices_of(outputs.output),
                                      .element_bytes = size_of(outputs.output.dtype),
                                      .totals = totals_of(outputs),
                                      .faults = runtime::fault_log(stream.device, problem.op)};
  const auto blocks = static_cast<unsigned>(ceil_div(arguments.rows, kSupportThreads));
  jit::launch<marked_rows_source>(std::monostate{}, {blocks, kSupportThreads}, stream, &arguments);
}

jit::Source marked_rows_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_marked_rows", "attention/cuda", "spoil",
                            "kSupportThreads", "MarkedRowsArguments", "spoil_marked_row", device);
}

}  // namespace keel::attention::cuda
