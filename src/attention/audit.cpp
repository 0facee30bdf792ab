#include "attention/audit.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "attention/compiler/int_range.h"
#include "attention/compiler/scalar.h"
#include "attention/cpu/audit.h"
#include "base/dtype.h"
#include "base/fault.h"

#if KEEL_WITH_CUDA
#include "attention/cuda/audit.h"
#include "attention/cuda/marked_rows.h"
#include "runtime/call_stream.h"
#endif

namespace keel::attention {
namespace {

// The pairs that are asked about.
struct Pairs {
  IntRange batch, head, query, key;
  std::span<const TensorView> captures;

  // Unless the node is no leaf, or one that only the device knows.
  std::optional<IntRange> range_of(const Node& node) const {
    switch (node.op) {
      case Op::kBatch:
        return batch;
      case Op::kHead:
        return head;
      case Op::kQuery:
        return query;
      case Op::kKey:
        return key;
      case Op::kDistance:
        return IntRange{query.lower - key.upper, query.upper - key.lower};
      case Op::kSize:
        return IntRange::just(captures[node.index].sizes[node.dim]);
      default:
        return std::nullopt;
    }
  }
};

// The numbers of the hazards that range analysis cannot rule out.
std::vector<int> find_suspects(const Program& program, const Pairs& pairs) {
  const Graph& graph = program.graph;
  NodeId last = 0;
  for (const auto [value, size] : program.hazards) last = std::max({last, value, size});
  std::vector<IntRange> ranges(last + 1);
  for (NodeId id = 0; id < std::ssize(ranges); ++id) {
    const Node& node = graph[id];
    if (node.operands.empty() || node.op == Op::kLoad) {
      ranges[id] = pairs.range_of(node).value_or(program.ranges[id]);
      continue;
    }
    std::array<IntRange, 3> operands;
    std::ranges::transform(node.operands, operands.begin(), [&](NodeId i) { return ranges[i]; });
    ranges[id] =
        infer_range(node, std::span(operands).first(node.operands.size()), program.signature);
  }

  std::vector<int> suspects;
  for (int number = 0; number < std::ssize(program.hazards); ++number) {
    const IntRange range = ranges[program.hazards[number].value];
    const IntRange size = ranges[program.hazards[number].size];
    const bool divides = size == IntRange::just(device::kNoSize);
    if (divides ? range.contains(0) : range.upper >= size.lower || range.lower < -size.lower) {
      suspects.push_back(number);
    }
  }
  return suspects;
}

// A node's value at one pair, if the host can know it from those of the earlier nodes.
std::optional<Scalar> value_at(const Pairs& pair, const Node& node,
                               std::span<const std::optional<Scalar>> values) {
  if (node.op == Op::kConst) return Scalar::of_constant(node);
  if (const auto range = pair.range_of(node)) return Scalar::of_int(range->lower);
  if (node.operands.empty() || node.op == Op::kLoad || is_loop(node.op)) return std::nullopt;

  const std::optional<Scalar>& first = values[node.operands[0]];
  if (node.op == Op::kSelect && first) return values[node.operands[first->integer != 0 ? 1 : 2]];
  const bool is_logic = node.type == Type::kBool && (node.op == Op::kAnd || node.op == Op::kOr);
  std::array<Scalar, 3> operands;
  size_t known = 0;
  for (const NodeId id : node.operands) {
    const std::optional<Scalar>& value = values[id];
    if (!value) continue;
    if (is_logic && (value->integer != 0) == (node.op == Op::kOr)) return value;
    operands.at(known++) = *value;
  }
  if (known < node.operands.size()) return std::nullopt;
  return evaluate(node.op, node.type, std::span(operands).first(known));
}

// An index that follows the positions is furthest out at a corner, or where a causal mask ends.
void throw_fault_at_corners(const Problem& audit, const Pairs& all) {
  const Program& program = *audit.program;
  const int64_t diagonal = std::min(all.query.upper, all.key.upper);
  const std::array<std::array<int64_t, 4>, 5> corners{
      {{all.batch.upper, all.head.upper, all.query.upper, all.key.upper},
       {all.batch.upper, all.head.upper, all.query.upper, 0},
       {all.batch.upper, all.head.upper, 0, all.key.upper},
       {all.batch.upper, all.head.upper, diagonal, diagonal},
       {0, 0, 0, 0}}};
  const auto [index, size] = program.culprit;
  std::vector<std::optional<Scalar>> values(std::max({program.keep, index, size}) + 1);
  for (const auto& [batch, head, query, key] : corners) {
    const Pairs pair{IntRange::just(batch), IntRange::just(head), IntRange::just(query),
                     IntRange::just(key), all.captures};
    for (NodeId id = 0; id < std::ssize(values); ++id) {
      values[id] = value_at(pair, program.graph[id], values);
    }
    const auto& [occurs, found, room] = std::tie(values[program.keep], values[index], values[size]);
    if (occurs && occurs->integer != 0 && found && room) {
      throw_fault(device::fault_of_program(audit.op, found->integer, room->integer));
    }
  }
}

Pairs pairs_of(const Problem& problem) {
  return {.batch = {0, problem.sequences() - 1},
          .head = {0, problem.shape.heads - 1},
          .query = {0, problem.positions() - 1},
          .key = {0, problem.shape.keys - 1},
          .captures = problem.inputs.modification.captures};
}

// The audit of the suspects that are computed from the score, or of the others. Null if none is.
std::shared_ptr<const Program> audit_program(const Problem& problem, bool on_score) {
  const Program& program = *problem.program;
  const Shape& shape = problem.shape;
  const auto is_chosen = [&](const Hazard& hazard) {
    return ((program.graph.dependence[hazard.value] & kOnScore) != 0) == on_score;
  };
  if (std::ranges::none_of(program.hazards, is_chosen) ||
      std::min({problem.sequences(), shape.heads, shape.queries, shape.keys}) == 0) {
    return nullptr;
  }
  std::vector<int> suspects = find_suspects(program, pairs_of(problem));
  std::erase_if(suspects, [&](int number) { return !is_chosen(program.hazards[number]); });
  if (suspects.empty()) return nullptr;
  Signature signature = program.signature;
  signature.suspects = std::move(suspects);
  return compile(problem.inputs.modification.program, signature);
}

// Only the attention kernels have the scores. So they run the audit in place of the call's program,
// and it leaves an LSE above -inf in just the rows that have a fault.
void run_with_score_audit(const Problem& problem, const Problem& audit, const Outputs& outputs,
                          [[maybe_unused]] const Context& context, const Attend& attend) {
#if KEEL_WITH_CUDA
  if (problem.inputs.query.device.kind != Device::Kind::kCpu) {
    Outputs marks = outputs;
    marks.lse.data = runtime::CallStream(marks.lse.device.index, context)
                         .allocate(marks.lse.numel() * size_of(marks.lse.dtype));
    attend(audit, marks);
    attend(problem, outputs);
    return cuda::spoil_marked_rows(problem, marks.lse, outputs, context);
  }
#endif
  attend(audit, outputs);
  const std::span marks(static_cast<const float*>(outputs.lse.data), outputs.lse.numel());
  const auto first = std::ranges::find_if(marks, [](float lse) { return std::isfinite(lse); });
  if (first != marks.end()) {
    const int64_t query = (first - marks.begin()) % problem.shape.queries;
    throw_fault({problem.op, device::FaultKind::kScoreIndex, query});
  }
  attend(problem, outputs);
}

}  // namespace

std::optional<Problem> plan_audit(const Problem& problem) {
  std::shared_ptr<const Program> program = audit_program(problem, /*on_score=*/false);
  if (!program) return std::nullopt;
  Problem audit = problem;
  audit.program = std::move(program);
  const bool knows_lengths = !problem.is_packed() && !problem.keys.lengths;
  if (knows_lengths) throw_fault_at_corners(audit, pairs_of(problem));
  return audit;
}

std::optional<Problem> plan_audit(const MaskProblem& problem) {
  const TensorView& states = problem.blocks.states;
  Problem call{.inputs = {},
               .shape = {.batch = states.sizes[0],
                         .heads = states.sizes[1],
                         .key_heads = states.sizes[1],
                         .queries = problem.queries,
                         .keys = problem.keys},
               .program = problem.program,
               .op = device::Operator::kBlockMaskCreation};
  call.inputs.query.device = states.device;
  call.inputs.modification = problem.mask;
  return plan_audit(call);
}

void run_audit(const Problem& audit, [[maybe_unused]] const Outputs* outputs,
               const Context& context) {
#if KEEL_WITH_CUDA
  if (audit.inputs.query.device.kind != Device::Kind::kCpu) {
    cuda::audit(audit, outputs, context);
    return;
  }
#endif
  cpu::audit(audit, context);
}

void run_audited(const Problem& problem, const Outputs& outputs, const Context& context,
                 const Attend& attend) {
  const std::optional<Problem> audit = plan_audit(problem);
  if (auto program = audit_program(problem, /*on_score=*/true)) {
    Problem of_scores = problem;
    of_scores.program = std::move(program);
    run_with_score_audit(problem, of_scores, outputs, context, attend);
  } else {
    attend(problem, outputs);
  }
  if (audit) run_audit(*audit, &outputs, context);
}

}  // namespace keel::attention
