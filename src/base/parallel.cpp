#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "base/thread_pool.h"

namespace keel {

void parallel_for(const Context& context, int64_t tasks,
                  const std::function<void(int64_t task, int worker)>& body) {
  const auto workers = static_cast<int>(std::min<int64_t>(context.threads, tasks));
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }

  std::atomic<int64_t> next_task = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr first_error;
  const std::function<void(int)> work = [&](int worker) {
    try {
      for (int64_t task = next_task++; task < tasks && !failed; task = next_task++) {
        body(task, worker);
      }
    } catch (...) {
      if (!failed.exchange(true)) first_error = std::current_exception();
    }
  };

  if (context.run_workers) {
    context.run_workers(workers, work);
  } else {
    share_with_pool(workers, work);
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace keel
