#include "attention/sm90/fit.h"

#include "attention/compiler/density.h"
#include "attention/cuda/layout.h"
#include "attention/cuda/variant.h"
#include "base/memo.h"

namespace keel::attention::sm90 {
namespace {

using namespace cuda;

// Other shapes cost more for each pair, so they must leave at most this share of the pairs.
constexpr double kWorthwhileShare = 0.8;

Fit estimate_fit(const Program& program) {
  const auto density = [&](int keys, int period) {
    return estimate_density(program, {kWidestTile, keys, period}).value_or(1);
  };
  const double limit = kWorthwhileShare * density(kWidestTile, 1);
  const int period = program.periodic.period;
  return {.is_periodic = period > 1 && density(kWidestTile, period) < limit,
          .halves_keys = density(kWidestTile / 2, 1) < limit,
          .is_plain = !lay_out_for_tiles(program, kWindowBytes).has_tables() &&
                      program.graph[program.slope].op == Op::kConst &&
                      program.trainable_loads.empty(),
          .density = estimate_density(program, {kWidestTile, kWidestTile}).value_or(0.5)};
}

}  // namespace

Fit fit_of(const std::shared_ptr<const Program>& program) {
  using Key = std::weak_ptr<const Program>;
  static Memo<Key, Fit, std::owner_less<Key>> fits;
  return fits.get(program, [&] {
    fits.forget_if([](const Key& key) { return key.expired(); });
    return estimate_fit(*program);
  });
}

}  // namespace keel::attention::sm90
