// Barriers in shared memory, and the ring of stages that is built from them.
#pragma once

#include "device/grid.cuh"
#include "device/warp.cuh"

namespace keel::device {

// An mbarrier. A phase ends when all arrivals, and all the bytes that they announced, are in.
class Barrier {
 public:
  KEEL_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  KEEL_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  KEEL_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until the cp.async copies that this thread has started have landed.
  KEEL_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase of this parity has ended.
  KEEL_DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  KEEL_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// Guards a ring of `kStages` buffers that some threads fill and others read. Each side numbers its
// uses 0, 1, 2, ..., and use `n` goes through buffer `stage(n)`. The count may
// wrap only if `kStages` is a power of two.
template <int kStages>
class Pipeline {
 public:
  KEEL_DEVICE static u32 stage(u32 use) { return use % kStages; }

  KEEL_DEVICE void init(int readers, int writers = 1) {
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(writers);
      empty_[i].init(readers);
    }
  }

  // Producer: waits until the buffer is free, and returns the barrier that announces its content.
  KEEL_DEVICE Barrier& acquire(u32 use) {
    empty_[stage(use)].wait(parity(use) ^ 1);
    return full(use);
  }

  KEEL_DEVICE Barrier& full(u32 use) { return full_[stage(use)]; }

  KEEL_DEVICE void wait(u32 use) { full(use).wait(parity(use)); }

  // A reader is one thread, or a whole warp.
  KEEL_DEVICE void release(u32 use) { empty_[stage(use)].arrive(); }

  KEEL_DEVICE void release_as_warp(u32 use) {
    __syncwarp();
    if (elect_one()) release(use);
  }

 private:
  KEEL_DEVICE static u32 parity(u32 use) { return use / kStages % 2; }

  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// A hardware barrier among some of a block's threads. Id 0 belongs to __syncthreads.
struct NamedBarrier {
  int id;
  int threads;

  KEEL_DEVICE void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  }

  KEEL_DEVICE void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
  }

  // Like `sync`, and returns whether any thread's `condition` holds.
  KEEL_DEVICE bool any(bool condition) const {
    u32 result;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; "
        "}"
        : "=r"(result)
        : "r"(id), "r"(threads), "r"(u32{condition})
        : "memory");
    return result != 0;
  }
};

// Shows this thread's writes to shared memory to TMA and the tensor cores.
KEEL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders TMA's accesses to global memory with this thread's own.
KEEL_DEVICE void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace keel::device
