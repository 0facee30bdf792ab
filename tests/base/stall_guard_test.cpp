#include "base/stall_guard.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace keel {
namespace {

using namespace std::chrono_literals;

// Its second worker comes `lateness` after the first has left.
struct CountingTeam {
  std::chrono::milliseconds lateness{0};
  int loops = 0;

  void run(StallGuard& guard, const StallGuard::Work& work) {
    const auto team = [&](int /*count*/, const StallGuard::Work& visit) {
      ++loops;
      visit(0);
      std::this_thread::sleep_for(lateness);
      visit(1);
    };
    guard.run(team, 2, work);
  }
};

TEST(StallGuard, AvoidsATeamThatStalledAndTriesItAgainLater) {
  StallGuard guard;
  CountingTeam team{.lateness = 10ms};
  std::atomic<int> runs = 0;
  const auto work = [&](int worker) { runs += worker == 0 ? 1 : 0; };
  for (int i = 0; i < 3; ++i) team.run(guard, work);
  EXPECT_EQ(team.loops, 1);
  EXPECT_EQ(runs, 3);
  std::this_thread::sleep_for(2s);
  team.run(guard, work);
  EXPECT_EQ(team.loops, 2);
}

TEST(StallGuard, LongTasksAreNoStall) {
  // The machine itself may stall now and then, but not in each of these attempts.
  int most_loops = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    StallGuard guard;
    CountingTeam team;
    for (int i = 0; i < 2; ++i) {
      team.run(guard, [](int worker) { std::this_thread::sleep_for(worker == 0 ? 3ms : 0ms); });
    }
    most_loops = std::max(most_loops, team.loops);
  }
  EXPECT_EQ(most_loops, 2);
}

}  // namespace
}  // namespace keel
