#include "attention/cpu/routine.h"

#include <algorithm>
#include <map>
#include <utility>

namespace keel::attention::cpu {
namespace {

Extent join(Extent a, Extent b) {
  if (a == Extent::kUniform || a == b) return b;
  return b == Extent::kUniform ? a : Extent::kPairs;
}

Lane real_lane(Type type) { return type == Type::kFloat ? Lane::kFloat : Lane::kDouble; }

bool is_in_loop(const Step& step) { return (step.dependence & kOnElement) != 0; }

// The steps that `last` needs for each element of a row, in order.
std::vector<int> body_of(const std::vector<Step>& steps, int last) {
  std::vector<bool> needed(last + 1);
  needed[last] = true;
  std::vector<int> body;
  for (int step = last; step >= 0; --step) {
    if (!needed[step] || !is_in_loop(steps[step])) continue;
    body.push_back(step);
    for (const int input : steps[step].inputs) needed[input] = true;
  }
  std::ranges::reverse(body);
  return body;
}

class Lowering {
 public:
  Lowering(const Program& program, const Bindings& bindings, const Kernels& kernels)
      : program_(program),
        bindings_(bindings),
        kernels_(kernels),
        step_of_(program.graph.nodes.size()) {}

  // Returns the step of each root.
  std::vector<int> lower(std::span<const NodeId> roots) {
    for (const NodeId id : program_.graph.reachable(roots)) step_of_[id] = lower_node(id);
    std::vector<int> results;
    for (const NodeId root : roots) results.push_back(spread(value(root, narrowest_lane(root))));
    return results;
  }

  std::vector<Step> take_steps() { return std::move(steps_); }

 private:
  Lane narrowest_lane(NodeId id) const {
    const Type type = program_.graph[id].type;
    if (is_real(type)) return real_lane(type);
    if (type == Type::kBool) return Lane::kInt32;
    const auto [lower, upper] = program_.ranges[id];
    return std::in_range<int32_t>(lower) && std::in_range<int32_t>(upper) ? Lane::kInt32
                                                                          : Lane::kInt64;
  }

  Extent leaf_extent(Op op) const {
    switch (op) {
      case Op::kScore:
        return Extent::kPairs;
      case Op::kQuery:
        return Extent::kQueries;
      case Op::kKey:
        return Extent::kKeys;
      case Op::kDistance:
        return Extent::kDistances;
      case Op::kLower:
      case Op::kUpper:
        return Extent::kTiles;
      case Op::kBlockState: {
        const BlockMask& mask = *bindings_.block_mask;
        const bool one_block = mask.query_block % kTile == 0 && mask.key_block % kTile == 0;
        return one_block ? Extent::kUniform : Extent::kPairs;
      }
      default:
        return Extent::kUniform;
    }
  }

  int push(Step step) {
    steps_.push_back(std::move(step));
    return static_cast<int>(steps_.size()) - 1;
  }

  // A step varies with all that its inputs vary with.
  int push_derived(Step step) {
    for (const int input : step.inputs) {
      step.extent = join(step.extent, steps_[input].extent);
      step.dependence |= steps_[input].dependence;
    }
    if (step.extent == Extent::kPairs) {
      for (int& input : step.inputs) input = spread(input);
    }
    return push(std::move(step));
  }

  int spread(int input) {
    if (steps_[input].extent != Extent::kKeys) return input;
    const auto [entry, is_new] = spread_.try_emplace(input);
    if (is_new) {
      entry->second = push({.kind = Step::Kind::kSpread,
                            .lane = steps_[input].lane,
                            .extent = Extent::kSpreadKeys,
                            .dependence = steps_[input].dependence,
                            .inputs = {input}});
    }
    return entry->second;
  }

  int zero(Lane lane) { return push({.lane = lane}); }

  int elementwise(Op op, Lane result, std::vector<int> inputs) {
    const Elementwise kernel = kernels_.find_elementwise(op, steps_[inputs.back()].lane, result);
    return push_derived({.kind = Step::Kind::kElementwise,
                         .op = op,
                         .lane = result,
                         .inputs = std::move(inputs),
                         .kernel = kernel});
  }

  // The step that holds an already lowered node in this lane.
  int value(NodeId id, Lane lane) {
    const int step = step_of_[id];
    if (steps_[step].lane == lane) return step;
    const auto [entry, is_new] = converted_.try_emplace({step, lane});
    if (is_new) entry->second = elementwise(Op::kCast, lane, {step});
    return entry->second;
  }

  int compare_with_zero(Op op, NodeId id) {
    const int step = step_of_[id];
    return elementwise(op, Lane::kInt32, {step, zero(steps_[step].lane)});
  }

  int lower_node(NodeId id) {
    const Node& node = program_.graph[id];
    if (node.op == Op::kLoad) return lower_load(node);
    if (is_loop(node.op)) return lower_loop(id);
    if (node.operands.empty()) return lower_leaf(id);

    const NodeId first = node.operands.front();
    if (node.op == Op::kDetach) return step_of_[first];
    if (node.op == Op::kCast) {
      return node.type == Type::kBool ? compare_with_zero(Op::kNotEqual, first)
                                      : value(first, narrowest_lane(id));
    }
    if (node.op == Op::kNot && node.type == Type::kBool) {
      return compare_with_zero(Op::kEqual, first);
    }

    // The lanes are listed from int32 up, so the greatest holds the result and every operand.
    Lane lane = narrowest_lane(id);
    for (const NodeId operand : node.operands) lane = std::max(lane, narrowest_lane(operand));
    std::vector<int> inputs;
    for (const NodeId operand : node.operands) {
      const bool is_condition = node.op == Op::kSelect && inputs.empty();
      inputs.push_back(value(operand, is_condition ? Lane::kInt32 : lane));
    }
    return elementwise(node.op, is_comparison(node.op) ? Lane::kInt32 : lane, std::move(inputs));
  }

  int lower_loop(NodeId id) {
    const Node& node = program_.graph[id];
    const Lane lane = std::max(narrowest_lane(id), narrowest_lane(node.operands[1]));
    const int term = value(node.operands[1], lane);
    const int fold = elementwise(step_of(node.op), lane, {term, term});
    Step& loop = steps_[fold];
    loop.kind = Step::Kind::kLoop;
    loop.dependence = program_.graph.dependence[id];
    loop.index = static_cast<int>(program_.graph[node.operands[0]].integer);
    loop.body = body_of(steps_, term);
    return fold;
  }

  int lower_leaf(NodeId id) {
    const Node& node = program_.graph[id];
    return push({.op = node.op,
                 .lane = narrowest_lane(id),
                 .extent = leaf_extent(node.op),
                 .dependence = program_.graph.dependence[id],
                 .constant = Scalar::of_constant(node),
                 .index = node.index,
                 .dim = node.dim});
  }

  // The offsets that vary with the key alone are summed apart from the rest, so that a load such as
  // bias[head, query, key] does nothing for each pair but add two numbers and read.
  int lower_load(const Node& node) {
    int key_offset = zero(Lane::kInt64);
    int other_offset = key_offset;
    for (int dim = 0; dim < std::ssize(node.operands); ++dim) {
      const int index = value(node.operands[dim], Lane::kInt64);
      int& offset = steps_[index].extent == Extent::kKeys ? key_offset : other_offset;
      offset = push_derived({.kind = Step::Kind::kOffset,
                             .lane = Lane::kInt64,
                             .inputs = {offset, index},
                             .index = node.index,
                             .dim = dim});
    }
    const bool wide = bindings_.captures[node.index].dtype == DType::kInt64;
    const Lane int_lane = wide ? Lane::kInt64 : Lane::kInt32;
    return push_derived({.kind = Step::Kind::kGather,
                         .lane = is_real(node.type) ? real_lane(node.type) : int_lane,
                         .inputs = {other_offset, key_offset},
                         .index = node.index});
  }

  const Program& program_;
  const Bindings& bindings_;
  const Kernels& kernels_;
  std::vector<Step> steps_;
  std::vector<int> step_of_;  // For each node.
  std::map<int, int> spread_;
  std::map<std::pair<int, Lane>, int> converted_;
};

// A value of the pairs gives up its memory after its last use, which keeps a long program in the
// cache. The others keep theirs, since they may serve the next tile too. So do those that a loop
// computes or reads, since the steps of its body run many times, and are never placed as users.
void assign_addresses(Routine& routine) {
  std::vector<int> uses(routine.steps.size());
  for (const Step& step : routine.steps) {
    for (const int input : step.inputs) ++uses[input];
  }
  for (const int result : routine.results) ++uses[result];

  routine.memory_bytes = kTileArea * sizeof(float);
  std::map<int64_t, std::vector<int64_t>> free_by_size;
  const auto place = [&](Step& step) {
    if (step.op == Op::kScore) return;
    std::vector<int64_t>& free = free_by_size[bytes_of(step)];
    if (free.empty()) {
      step.address = routine.memory_bytes;
      routine.memory_bytes += bytes_of(step);
    } else {
      step.address = free.back();
      free.pop_back();
    }
    for (const int input : step.inputs) {
      const Step& source = routine.steps[input];
      if (--uses[input] == 0 && source.extent == Extent::kPairs && !is_in_loop(source)) {
        free_by_size[bytes_of(source)].push_back(source.address);
      }
    }
  };
  for (Step& step : routine.steps) {
    if (!is_in_loop(step)) continue;
    step.address = routine.memory_bytes;
    routine.memory_bytes += bytes_of(step);
  }
  for (const int step : routine.before_scores) place(routine.steps[step]);
  for (const int step : routine.after_scores) place(routine.steps[step]);
}

}  // namespace

int64_t bytes_of(const Step& step) {
  const int64_t element = size_of(step.lane);
  switch (step.extent) {
    case Extent::kUniform:
      return element * kMaxLanes;
    case Extent::kDistances:
      return element * 2 * kTile;
    case Extent::kSpreadKeys:
      return element * kTile * kMaxLanes;
    case Extent::kPairs:
      return element * kTileArea;
    default:
      return element * kTile;
  }
}

Routine lower(const Program& program, std::span<const NodeId> roots, const Bindings& bindings,
              const Kernels& kernels) {
  Lowering lowering(program, bindings, kernels);
  Routine routine;
  routine.bindings = bindings;
  routine.results = lowering.lower(roots);
  routine.steps = lowering.take_steps();
  for (int step = 0; step < std::ssize(routine.steps); ++step) {
    if (is_in_loop(routine.steps[step])) continue;
    const bool needs_scores = (routine.steps[step].dependence & kOnScore) != 0;
    (needs_scores ? routine.after_scores : routine.before_scores).push_back(step);
  }
  for (const int result : routine.results)
    routine.result_bodies.push_back(body_of(routine.steps, result));
  assign_addresses(routine);
  return routine;
}

}  // namespace keel::attention::cpu
