// The library's own threads. A loop on them never waits for a thread that has not joined it.
#pragma once

#include <functional>

namespace keel {

// Runs `work(0)` on this thread, and `work(1)` up to at most `work(count - 1)` on the threads that
// turn up before that returns. So each `work` must take its tasks from a common queue. It must not
// throw. Safe from many threads, and after fork.
void share_with_pool(int count, const std::function<void(int worker)>& work);

}  // namespace keel
