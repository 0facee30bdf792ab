// How a thread block finds its work in the arena.
#pragma once

#include "device/basics.cuh"
#include "jpeg/cuda/arguments.h"

namespace keel::jpeg::cuda {

using namespace device;

template <class T>
KEEL_DEVICE T* at(const Arguments& arguments, Offset<T> offset) {
  return offset.in(arguments.arena);
}

// The last of `count` items whose key is at most `value`. The first one's is.
template <class T, class Key>
KEEL_DEVICE u32 last_at_most(const T* items, u32 count, u32 value, Key key) {
  u32 found = 0;
  while (count > 1) {
    const u32 half = count / 2;
    if (key(items[found + half]) <= value) found += half;
    count -= half;
  }
  return found;
}

template <class Work>
KEEL_DEVICE u32 owner_of(u32 task, const Arguments& arguments, List<Work> list) {
  return last_at_most(at(arguments, list.items), list.count, task,
                      [](const Work& work) { return work.first_task; });
}

template <class Work>
KEEL_DEVICE const Work& work_of(u32 task, const Arguments& arguments, List<Work> list) {
  return at(arguments, list.items)[owner_of(task, arguments, list)];
}

template <int kThreads, class T>
KEEL_DEVICE void copy_to_shared(T& target, const T& source) {
  for (u32 chunk = threadIdx.x; chunk < sizeof(T) / sizeof(uint4); chunk += kThreads) {
    reinterpret_cast<uint4*>(&target)[chunk] = reinterpret_cast<const uint4*>(&source)[chunk];
  }
}

}  // namespace keel::jpeg::cuda
