// A map of values that are costly to make, safe from many threads.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <utility>

namespace keel {

// Makes values outside its lock, so that a compile never holds up the threads that need none. Two
// threads may then make the same value, and the first to finish wins.
template <class Key, class Value, class Less = std::less<Key>>
class Memo {
 public:
  template <class Make>
  Value get(const Key& key, Make make) {
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = values_.find(key); found != values_.end()) return found->second;
    }
    Value value = make();
    const std::scoped_lock lock(mutex_);
    return values_.try_emplace(key, std::move(value)).first->second;
  }

  bool contains(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return values_.contains(key);
  }

  template <class Predicate>
  void forget_if(Predicate stale) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(values_, [&](const auto& entry) { return stale(entry.first); });
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value, Less> values_;
};

}  // namespace keel
