// Steers loops away from a team of threads while the machine is too busy for it.
//
// An OpenMP team is the cheapest place for a loop, since its threads are already awake. But the
// loop ends only when all of them have come by, and one that has no core takes a time slice to.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace keel {

class StallGuard {
 public:
  using Work = std::function<void(int worker)>;
  using Team = std::function<void(int count, const Work& work)>;

  // Runs the loop on `team`, or with `share_with_pool` if the team has stalled of late.
  void run(const Team& team, int count, const Work& work);

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<Clock::time_point> avoided_until_{Clock::time_point::min()};
};

}  // namespace keel
