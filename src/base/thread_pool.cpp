#include "base/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace keel {
namespace {

using Clock = std::chrono::steady_clock;

// About what it costs to sleep and be woken. The loops of one call follow each other within this.
constexpr std::chrono::microseconds kSpinTime{50};

// A program that has stopped calling keeps no threads.
constexpr std::chrono::seconds kIdleTime{1};

bool spin_until(const auto& is_done) {
  const Clock::time_point deadline = Clock::now() + kSpinTime;
  while (!is_done()) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

struct Loop {
  const std::function<void(int)>& work;
  int seats;
  int taken = 1;  // The caller has the first.
  std::atomic<int> helpers = 0;
};

class Pool {
 public:
  // Never destroyed, since its threads may outlive `main`. A forked child has none of them, and may
  // have inherited a locked mutex, so it starts afresh.
  static Pool& instance() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void run(Loop& loop) {
    open(loop);
    loop.work(0);
    close(loop);
  }

 private:
  void open(Loop& loop) {
    const int wanted = loop.seats - 1;
    std::unique_lock lock(mutex_);
    try {
      for (; threads_ < wanted; ++threads_) std::thread(&Pool::serve, this).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The process is at its limit of threads. Those that it has take every task.
    }
    loops_.push_back(&loop);
    has_seats_ = true;
    const bool wants_all = wanted >= threads_;
    lock.unlock();
    if (wants_all) return opened_.notify_all();
    for (int i = 0; i < wanted; ++i) opened_.notify_one();
  }

  void close(Loop& loop) {
    std::unique_lock lock(mutex_);
    withdraw(loop);
    lock.unlock();
    const auto is_finished = [&] { return loop.helpers == 0; };
    if (spin_until(is_finished)) return;
    // Sleeping frees this core for a helper that has lost its own in the middle of a task.
    lock.lock();
    finished_.wait(lock, is_finished);
  }

  void withdraw(Loop& loop) {
    std::erase(loops_, &loop);
    has_seats_ = !loops_.empty();
  }

  void serve() {
    pthread_setname_np(pthread_self(), "torchkeel");
    const auto has_seats = [&] { return has_seats_.load(); };
    std::unique_lock lock(mutex_);
    while (opened_.wait_for(lock, kIdleTime, has_seats)) {
      Loop& loop = *loops_.front();
      const int worker = loop.taken++;
      if (loop.taken == loop.seats) withdraw(loop);
      ++loop.helpers;
      lock.unlock();
      loop.work(worker);
      if (--loop.helpers == 0) {  // The loop may be gone from here on.
        lock.lock();
        lock.unlock();  // Its caller is now asleep, or has yet to look at the count.
        finished_.notify_all();
      }
      spin_until(has_seats);
      lock.lock();
    }
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable finished_;
  std::vector<Loop*> loops_;  // Those with a free seat, oldest first.
  std::atomic<bool> has_seats_ = false;
  int threads_ = 0;
};

}  // namespace

void share_with_pool(int count, const std::function<void(int worker)>& work) {
  if (count <= 1) return work(0);
  Loop loop{.work = work, .seats = count};
  Pool::instance().run(loop);
}

}  // namespace keel
