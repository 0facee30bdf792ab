#include "base/stall_guard.h"

#include <algorithm>
#include <vector>

#include "base/thread_pool.h"

namespace keel {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than waking a thread takes, and shorter than a time slice.
constexpr std::chrono::microseconds kShortestStall{750};

// The team is avoided for this many times as long as it stalled, so trying it again costs 1%.
constexpr int kPatience = 100;
constexpr std::chrono::seconds kLongestAvoidance{2};

struct Visit {
  Clock::time_point start;
  Clock::time_point end;
};

// The time in which there were tasks, and some worker to do them. The first worker to leave has
// found none left, so one that comes after that only kept the others waiting.
Clock::duration useful_time(const std::vector<Visit>& visits) {
  const Clock::time_point emptied = std::ranges::min(visits, {}, &Visit::end).end;
  Clock::time_point end = emptied;
  for (const Visit& visit : visits) {
    if (visit.start < emptied) end = std::max(end, visit.end);
  }
  return end - std::ranges::min(visits, {}, &Visit::start).start;
}

}  // namespace

void StallGuard::run(const Team& team, int count, const Work& work) {
  const Clock::time_point start = Clock::now();
  if (start < avoided_until_.load(std::memory_order_relaxed)) return share_with_pool(count, work);

  std::vector<Visit> visits(count);
  team(count, [&](int worker) {
    const Clock::time_point arrival = Clock::now();
    work(worker);
    visits[worker] = {arrival, Clock::now()};
  });
  const Clock::time_point end = Clock::now();
  if (const Clock::duration stall = end - start - useful_time(visits); stall >= kShortestStall) {
    avoided_until_ = end + std::min<Clock::duration>(kPatience * stall, kLongestAvoidance);
  }
}

}  // namespace keel
