// Times the cached queries on whichever driver is found, and fails if one takes 20 ns.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <limits>

#include "keel/topology.h"

namespace {

constexpr double kLimitNanoseconds = 20;
constexpr int kCalls = 1 << 20;
constexpr int kRounds = 7;

// The best round in CPU time, so that other processes do not count.
template <class Query>
bool is_quick(const char* name, int count, Query query) {
  double best = std::numeric_limits<double>::infinity();
  long yeses = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::clock_t start = std::clock();
    for (int call = 0, device = 0; call < kCalls; ++call) {
      yeses += static_cast<bool>(query(device));
      if (++device == count) device = 0;
    }
    best = std::min(best, 1e9 * (std::clock() - start) / CLOCKS_PER_SEC / kCalls);
  }
  std::printf("%-26s %5.1f ns, %3ld%% yes\n", name, best, 100 * yeses / kRounds / kCalls);
  return best < kLimitNanoseconds;
}

}  // namespace

int main() {
  using namespace keel::topology;
  const int count = device_count();
  if (count == 0) {
    std::puts("There is no GPU to ask about.");
    return 1;
  }
  const bool results[] = {
      is_quick("can_access_peer", count, [](int peer) { return can_access_peer(0, peer); }),
      is_quick("can_access_peer, verified", count,
               [](int peer) { return can_access_peer(0, peer, /*verify=*/true); }),
      is_quick("fabric_supported", count, [](int device) { return fabric_supported(device); })};
  return std::ranges::count(results, false) == 0 ? 0 : 1;
}
