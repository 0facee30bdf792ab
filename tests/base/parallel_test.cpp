#include "base/parallel.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

namespace keel {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

Context with_threads(int threads) {
  Context context;
  context.threads = threads;
  return context;
}

int64_t sum_of_tasks(int threads, int64_t tasks) {
  std::atomic<int64_t> sum = 0;
  parallel_for(with_threads(threads), tasks, [&](int64_t task, int) { sum += task; });
  return sum;
}

TEST(ParallelFor, RunsEachTaskOnce) {
  for (const int threads : {0, 1, 2, 7}) {
    for (const int tasks : {0, 1, 3, 1000}) {
      std::vector<int> runs(tasks);
      parallel_for(with_threads(threads), tasks, [&](int64_t task, int) { ++runs.at(task); });
      EXPECT_THAT(runs, Each(1)) << threads << " threads, " << tasks << " tasks";
    }
  }
}

TEST(ParallelFor, GivesConcurrentTasksDistinctWorkers) {
  std::latch all_running(4);
  std::vector<int> tasks_of_worker(4);
  parallel_for(with_threads(4), 4, [&](int64_t, int worker) {
    ++tasks_of_worker.at(worker);
    all_running.arrive_and_wait();
  });
  EXPECT_THAT(tasks_of_worker, Each(1));
}

TEST(ParallelFor, RethrowsWithTypeAndMessage) {
  const auto body = [](int64_t task, int) {
    if (task == 5) throw std::out_of_range("task 5");
  };
  for (const int threads : {1, 4}) {
    EXPECT_THAT([&] { parallel_for(with_threads(threads), 100, body); },
                ThrowsMessage<std::out_of_range>(StrEq("task 5")));
  }
}

TEST(ParallelFor, UsesTheCallersPoolAndStartsNoTaskAfterAnError) {
  std::vector<int> workers;
  Context context = with_threads(3);
  context.run_workers = [&](int count, const std::function<void(int)>& work) {
    for (int worker = 0; worker < count; ++worker) {
      workers.push_back(worker);
      EXPECT_NO_THROW(work(worker));
    }
  };
  std::vector<int64_t> started;
  const auto body = [&](int64_t task, int) {
    started.push_back(task);
    if (task == 1) throw std::runtime_error("stop");
  };
  EXPECT_THROW(parallel_for(context, 10, body), std::runtime_error);
  EXPECT_THAT(workers, ElementsAre(0, 1, 2));
  EXPECT_THAT(started, ElementsAre(0, 1));
}

TEST(ParallelFor, IsSafeFromManyThreads) {
  std::vector<int64_t> sums(4);
  {
    std::vector<std::jthread> callers;
    callers.reserve(sums.size());
    for (int64_t& sum : sums) callers.emplace_back([&sum] { sum = sum_of_tasks(3, 1000); });
  }
  EXPECT_THAT(sums, Each(499500));
}

// The pool's threads are all stuck in another loop, as if they had no cores.
TEST(ParallelFor, DoesNotWaitForThreadsThatCannotJoin) {
  constexpr int kThreads = 32;  // More than any other loop of this process has asked for.
  std::latch all_stuck(kThreads);
  std::latch released(1);
  const std::jthread other([&] {
    parallel_for(with_threads(kThreads), kThreads, [&](int64_t, int) {
      all_stuck.count_down();
      released.wait();
    });
  });
  all_stuck.wait();
  EXPECT_EQ(sum_of_tasks(4, 1000), 499500);
  released.count_down();
}

TEST(ParallelFor, LoopsMayBeNestedAndFollowEachOtherClosely) {
  std::atomic<int64_t> sum = 0;
  parallel_for(with_threads(3), 2000, [&](int64_t, int) { sum += sum_of_tasks(3, 4); });
  EXPECT_EQ(sum, 2000 * 6);
}

TEST(ParallelForDeathTest, WorksAfterFork) {
  ASSERT_EQ(sum_of_tasks(4, 10), 45);
  EXPECT_EXIT(std::_Exit(static_cast<int>(sum_of_tasks(4, 10))), testing::ExitedWithCode(45), "");
}

}  // namespace
}  // namespace keel
