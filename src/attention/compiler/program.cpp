// The compiler's passes, in order.
#include "attention/compiler/program.h"

#include <pthread.h>

#include <limits>
#include <mutex>
#include <utility>
#include <vector>

#include "attention/compiler/builder.h"
#include "attention/compiler/derivative.h"
#include "attention/compiler/hazards.h"
#include "attention/compiler/mask.h"
#include "attention/compiler/parse.h"
#include "attention/compiler/period.h"
#include "attention/compiler/program_cache.h"
#include "attention/compiler/simplify.h"
#include "attention/compiler/tile_analysis.h"
#include "base/error.h"
#include "keel/attention.h"

namespace keel::attention {
namespace {

// Far more than one model uses. A program takes a few kilobytes.
constexpr size_t kCachedPrograms = 1024;

// One simplified value for each node of `source`.
std::vector<Expr> import_nodes(Builder& builder, const Source& source) {
  std::vector<Expr> values;
  for (Node node : source.nodes) {
    for (NodeId& operand : node.operands) operand = values[operand].id();
    const bool divides = node.op == Op::kFloorDiv || node.op == Op::kMod;
    require(!divides || node.type != Type::kInt || !Expr(builder, node.operands[1]).is(0),
            "flex_attention: an integer divisor must not be zero, got one that always is");
    values.push_back(simplify(builder, node));
  }
  return values;
}

// Written with inequalities, which stay decidable on a tile that spans blocks of two states.
Expr under_block_mask(Expr mask) {
  Builder& builder = mask.builder();
  const auto is_at_least = [&](BlockState state) {
    return less_equal(builder.integer(static_cast<int64_t>(state)), builder.index(Op::kBlockState));
  };
  return is_at_least(BlockState::kPartial) & (is_at_least(BlockState::kFull) | mask);
}

Program build_audit(Expr keep, Expr score, std::span<const Risk> hazards) {
  Builder& builder = keep.builder();
  std::vector<Risk> suspects;
  for (const int number : builder.signature().suspects) suspects.push_back(hazards[number]);
  const Fault fault = fault_of(keep, score, suspects);
  const Expr zero = zero_like(score);
  if (are_on_score(suspects)) {
    const Expr nothing = real_like(score, -std::numeric_limits<double>::infinity());
    const TileTests tiles = analyse_tiles(without_marks(keep));
    return builder.finish({.keep = without_marks(keep),
                           .score = where(fault.occurs, zero, nothing),
                           .slope = zero,
                           .any_kept = tiles.any_kept,
                           .all_kept = tiles.all_kept});
  }
  const TileTests tiles = analyse_tiles(fault.occurs);
  return builder.finish({.keep = fault.occurs,
                         .score = zero,
                         .slope = zero,
                         .any_kept = tiles.any_kept,
                         .all_kept = tiles.all_kept,
                         .culprit = fault.culprit});
}

Program build_program(std::string_view text, const Signature& signature) {
  require(signature.index_bits == 24 || signature.index_bits == 31,
          "flex_attention: indices must have 24 or 31 bits, got {}", signature.index_bits);
  const Source source = parse(text, signature.captures);
  Builder builder(signature);
  const std::vector<Expr> values = import_nodes(builder, source);

  const Expr mask = values[source.mask];
  const MaskedValue score = extract_mask(values[source.score]);
  const Expr marked_keep = (signature.has_block_mask ? under_block_mask(mask) : mask) & score.keep;
  std::vector<Risk> hazards = hazards_of(marked_keep, score.value);
  if (!signature.suspects.empty()) return build_audit(marked_keep, score.value, hazards);

  for (auto& [value, size] : hazards) {
    value = without_marks(value);
    size = without_marks(size);
  }
  const Expr keep = without_marks(marked_keep);
  const TileTests tiles = analyse_tiles(keep);
  const int period = period_of(keep);
  return builder.finish({.keep = keep,
                         .score = without_marks(score.value),
                         .slope = without_marks(derivative(score.value)),
                         .any_kept = tiles.any_kept,
                         .all_kept = tiles.all_kept,
                         .trainable_loads = derivatives_by_loads(score.value),
                         .period = period,
                         .periodic = period == 1 ? tiles : analyse_tiles(keep, period),
                         .hazards = std::move(hazards)});
}

struct SharedCache {
  std::mutex mutex;
  ProgramCache programs{kCachedPrograms};
};

SharedCache& shared_cache() {
  // Never destroyed, since other threads may still call in while the process exits.
  static SharedCache* const cache = [] {
    auto* created = new SharedCache;
    // A fork must not copy the mutex while another thread holds it.
    const auto unlock = [] { shared_cache().mutex.unlock(); };
    pthread_atfork([] { shared_cache().mutex.lock(); }, unlock, unlock);
    return created;
  }();
  return *cache;
}

}  // namespace

std::shared_ptr<const Program> compile(std::string_view text, const Signature& signature) {
  SharedCache& cache = shared_cache();
  {
    const std::scoped_lock lock(cache.mutex);
    if (auto program = cache.programs.find(text, signature)) return program;
  }
  auto program = std::make_shared<const Program>(build_program(text, signature));
  const std::scoped_lock lock(cache.mutex);
  return cache.programs.insert(text, std::move(program));
}

}  // namespace keel::attention
