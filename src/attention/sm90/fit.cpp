#include "attention/sm90/fit.h"

#include <algorithm>
#include <memory>

#include "attention/compiler/density.h"
#include "attention/sm90/arguments.h"
#include "base/memo.h"

namespace keel::attention::sm90 {
namespace {

// Other shapes cost more for each pair, so they must leave at most this share of the pairs.
constexpr double kWorthwhileShare = 0.8;

struct Fit {
  bool is_periodic = false;
  bool halves_keys = false;
};

Fit estimate_fit(const Program& program) {
  const auto density = [&](int keys, int period) {
    return estimate_density(program, {kForwardTileQueries, keys, period}).value_or(1);
  };
  const double limit = kWorthwhileShare * density(kTileKeys, 1);
  const int period = program.periodic.period;
  return {.is_periodic = period > 1 && density(kTileKeys, period) < limit,
          .halves_keys = density(kTileKeys / 2, 1) < limit};
}

Fit fit_of(const std::shared_ptr<const Program>& program) {
  using Key = std::weak_ptr<const Program>;
  static Memo<Key, Fit, std::owner_less<Key>> fits;
  return fits.get(program, [&] {
    fits.forget_if([](const Key& key) { return key.expired(); });
    return estimate_fit(*program);
  });
}

// Dropout's draws, turns and the sums for captures all follow neighbouring pairs.
bool can_be_periodic(const Problem& problem, const Variant& variant) {
  const Program& program = *problem.program;
  const bool trains = variant.pass == Pass::kBackward && !program.trainable_loads.empty();
  const bool fills_tiles = std::min(problem.shape.queries, problem.shape.keys) >=
                           int64_t{kWidestTile} * program.periodic.period;
  return fills_tiles && !variant.drops && !variant.takes_turns && !trains;
}

}  // namespace

Variant fitted_variant(const Problem& problem, Pass pass) {
  Variant variant = variant_of(problem, pass);
  const Fit fit = fit_of(problem.program);
  if (fit.is_periodic && can_be_periodic(problem, variant)) {
    variant.period = problem.program->periodic.period;
    if (variant.blocks != Blocks::kNone) variant.blocks = Blocks::kAnySize;
  } else {
    variant.halves_keys = fit.halves_keys && pass == Pass::kForward;
  }
  return variant;
}

}  // namespace keel::attention::sm90
