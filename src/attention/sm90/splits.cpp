#include "attention/sm90/splits.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace keel::attention::sm90 {
namespace {

constexpr int kMostSplits = 16;
constexpr double kWorthwhileShare = 0.95;

// Times are counted in tiles of queries.
constexpr double kItemTime = 2.5;  // To load the keys, and to store their gradients.
constexpr double kShareTime = 4;   // To store those in float32 instead, and to read them again.
constexpr double kLaunchTime = 2;

double estimate_time(const KeyItems& items, int splits, int multiprocessors) {
  const auto tiles = static_cast<double>(ceil_div(items.query_tiles, splits));
  const double fixed = splits == 1 ? kItemTime : kItemTime + kShareTime;
  const double mean = items.density * tiles + fixed;
  const double launch = splits == 1 ? 0 : kLaunchTime;
  const int64_t count = items.count * splits;
  // Under a causal mask the items run from empty to twice the mean, and the short ones fill gaps.
  if (items.density > 0.25 && items.density < 0.75) {
    return std::max(tiles + fixed, mean * static_cast<double>(count) / multiprocessors) + launch;
  }
  return mean * static_cast<double>(ceil_div(count, multiprocessors)) + launch;
}

}  // namespace

int choose_splits(const KeyItems& items, int multiprocessors) {
  int best = 1;
  double least = estimate_time(items, 1, multiprocessors);
  // With many rounds there is little to gain, and the shares would take much memory.
  for (int splits = 2; splits <= kMostSplits && items.count * splits <= 8 * multiprocessors;
       ++splits) {
    const double time = estimate_time(items, splits, multiprocessors);
    if (time >= kWorthwhileShare * least) continue;
    best = splits;
    least = time;
  }
  return best;
}

}  // namespace keel::attention::sm90
