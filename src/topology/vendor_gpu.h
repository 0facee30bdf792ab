// A Gpu over CUDA or HIP, whose functions differ in little but how they are told the device.
#pragma once

#include <bit>
#include <cstddef>

#include "topology/driver.h"

namespace keel::topology {

// A Hold has the vendor's `api`, types and constants, `peer_handle()`, and `call(function, ...)`,
// which runs with its device current and returns a result that is zero for success.
template <class Hold>
class VendorGpu : public Gpu {
 public:
  template <class Api>
  VendorGpu(const Api& api, int device) : hold_(api, device) {}

  ~VendorGpu() override {
    if (stream_ != nullptr) hold_.call(hold_.api.destroy_stream, stream_);
  }

  bool enable_peer_access(Gpu& peer) override {
    const int result = hold_.call(hold_.api.enable_peer_access, handle_of(peer), 0U);
    if (result == Hold::kPeerAccessAlreadyEnabled) return false;
    hold_.api.check(result, "enable peer access");
    return true;
  }

  void disable_peer_access(Gpu& peer) noexcept override {
    hold_.call(hold_.api.disable_peer_access, handle_of(peer));
  }

  Memory allocate(size_t bytes) override {
    typename Hold::Address address{};
    hold_.api.check(hold_.call(hold_.api.allocate, &address, bytes), "allocate GPU memory");
    // NOLINTNEXTLINE(bugprone-bitwise-pointer-cast): only HIP's addresses are pointers.
    return {std::bit_cast<void*>(address),
            [this, address](void*) { hold_.call(hold_.api.free, address); }};
  }

  Memory allocate_pinned(size_t bytes) override {
    void* data = nullptr;
    hold_.api.check(hold_.call(hold_.api.allocate_pinned, &data, bytes, 0U),
                    "allocate pinned memory");
    return {data, [this](void* pinned) { hold_.call(hold_.api.free_pinned, pinned); }};
  }

  void copy(void* destination, const void* source, size_t bytes, int repeats) override {
    const auto queue_and_wait = [&] {
      int result = 0;
      if (stream_ == nullptr) result = hold_.api.create_stream(&stream_, Hold::kNonBlockingStream);
      for (int i = 0; i < repeats && result == 0; ++i) {
        result = hold_.queue_copy(destination, source, bytes, stream_);
      }
      return result == 0 ? hold_.api.await_stream(stream_) : result;
    };
    hold_.api.check(hold_.call(queue_and_wait), "copy memory");
  }

 private:
  static auto handle_of(Gpu& gpu) { return static_cast<VendorGpu&>(gpu).hold_.peer_handle(); }

  Hold hold_;
  Hold::Stream stream_ = nullptr;
};

}  // namespace keel::topology
