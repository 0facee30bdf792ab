// A scratch object for each thread of a parallel loop, made when the thread first asks for it.
#pragma once

#include <memory>
#include <vector>

#include "base/cpu/work.h"
#include "keel/context.h"

namespace keel {

template <typename T>
class PerWorker {
 public:
  explicit PerWorker(const Context& context) : objects_(thread_count(context)) {}

  template <typename... Args>
  T& get(int worker, const Args&... args) {
    if (!objects_[worker]) objects_[worker] = std::make_unique<T>(args...);
    return *objects_[worker];
  }

 private:
  std::vector<std::unique_ptr<T>> objects_;
};

}  // namespace keel
