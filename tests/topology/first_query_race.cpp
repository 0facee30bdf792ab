// Sixteen threads make the first queries of a process at once, under ThreadSanitizer. Run it on the
// doubles, with machines/fabric.txt and an IMEX channel.
#include <atomic>
#include <cstdio>
#include <latch>
#include <thread>
#include <vector>

#include "keel/topology.h"

namespace {

using namespace keel::topology;

constexpr int kThreads = 16;
constexpr int kKindsOfQuery = 6;

bool is_answered_rightly(int kind) {
  switch (kind) {
    case 0:
      return static_cast<bool>(can_access_peer(0, 1));
    case 1:
      return can_access_peer(0, 3).why_not.ends_with("does not carry peer traffic");
    case 2:
      return static_cast<bool>(can_access_peer(1, 0, /*verify=*/true));
    case 3:
      return static_cast<bool>(fabric_supported(2));
    case 4:
      enable_peer_access(0, 1);
      return true;
    default:
      return discover().devices.size() == 4;
  }
}

}  // namespace

int main() {
  std::latch start(kThreads);
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::thread([&, thread] {
      start.arrive_and_wait();
      for (int step = 0; step < kKindsOfQuery; ++step) {
        if (!is_answered_rightly((thread + step) % kKindsOfQuery)) ++wrong;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d wrong answers\n", wrong.load());
  return wrong == 0 ? 0 : 1;
}
