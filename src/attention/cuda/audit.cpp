#include "attention/cuda/audit.h"

#include "attention/cuda/launcher.h"
#include "attention/cuda/work_list.h"
#include "base/dtype.h"
#include "jit/spelling.h"
#include "runtime/fault_log.h"

namespace keel::attention::cuda {

void audit(const Problem& problem, const Outputs* outputs, const Context& context) {
  const runtime::CallStream stream(problem.inputs.query.device.index, context);
  const Launcher launcher(audit_source, problem.program, audit_variant(problem), stream);

  Problem distinct = problem;
  distinct.shape.heads = distinct.shape.key_heads = problem.audited_heads();
  if (!problem.is_packed()) distinct.shape.batch = problem.audited_sequences();
  WorkList list = plan_work_list(distinct, /*holds_keys=*/false, kAuditTiles, 1, stream.info());
  distinct.shape.queries = problem.positions();

  AuditArguments arguments{
      .lengths = indices(problem.is_packed() ? std::nullopt : problem.keys.lengths),
      .batch = static_cast<int>(problem.shape.batch),
      .heads = static_cast<int>(problem.shape.heads),
      .queries = static_cast<int>(problem.shape.queries),
      .output = {},
      .element_bytes = 0,
      .totals = {},
      .call = launcher.bind_call(distinct, {&list, 1})};
  arguments.call.program.sequences.faults = runtime::fault_log(stream.device, problem.op);
  if (outputs != nullptr) {
    arguments.output = matrices_of(outputs->output);
    arguments.element_bytes = size_of(outputs->output.dtype);
    arguments.totals = totals_of(*outputs);
  }
  launcher.launch_blocks(launcher.kernels().pass, count_blocks(list), &arguments);
}

Variant audit_variant(const Problem& problem) {
  return {.pass = Pass::kAudit,
          .blocks = problem.inputs.block_mask ? Blocks::kAnySize : Blocks::kNone,
          .packed = problem.is_packed(),
          .paged = problem.keys.page_table.has_value()};
}

jit::Source audit_source(const Program& program, const Variant& variant,
                         const runtime::DeviceInfo& device) {
  const char* name = kernel_name(variant.pass);
  const std::string kernel =
      jit::entry_point(name, "kSupportThreads", "AuditArguments",
                       for_each_item(variant, "audit<Rendered>(arguments, item)"));
  return jit::unit(name, "attention/cuda", "audit", program_text(program, variant) + kernel,
                   device);
}

}  // namespace keel::attention::cuda
