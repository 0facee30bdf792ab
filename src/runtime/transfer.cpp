#include "runtime/transfer.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#include "base/error.h"
#include "runtime/driver.h"

namespace keel::runtime {

void copy_to_device(void* target, const void* source, size_t bytes, const Stream& stream) {
  if (bytes == 0) return;
  const ContextScope context(stream);
  check(driver().copy_to_device(reinterpret_cast<CUdeviceptr>(target), source, bytes,
                                static_cast<CUstream>(stream.handle)),
        "copy to the GPU");
}

void copy_to_host(void* target, const void* source, size_t bytes, const Stream& stream) {
  if (bytes == 0) return;
  const ContextScope context(stream);
  check(driver().copy_to_host(target, reinterpret_cast<CUdeviceptr>(source), bytes,
                              static_cast<CUstream>(stream.handle)),
        "copy from the GPU");
}

Event::Event(int device) : api_(driver()), device_(device) {
  const ContextScope context(device);
  CUevent event = nullptr;
  check(driver().create_event(&event, CU_EVENT_DISABLE_TIMING), "create an event");
  event_ = event;
}

Event::~Event() { api_.destroy_event(static_cast<CUevent>(event_)); }

void Event::record(const Stream& stream) {
  const ContextScope context(stream);
  check(driver().record_event(static_cast<CUevent>(event_), static_cast<CUstream>(stream.handle)),
        "record an event");
}

bool Event::has_passed() const {
  const RelaxedCaptureScope relaxed;  // Another thread may be capturing a graph.
  const ContextScope context(device_);
  const CUresult result = driver().query_event(static_cast<CUevent>(event_));
  if (result == CUDA_ERROR_NOT_READY) return false;
  check(result, "query an event");
  return true;
}

void Event::wait() const {
  const RelaxedCaptureScope relaxed;
  const ContextScope context(device_);
  check(driver().await_event(static_cast<CUevent>(event_)), "wait for the GPU");
}

void require_no_capture(const char* op, const Stream& stream) {
  const ContextScope context(stream);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().capture_status(static_cast<CUstream>(stream.handle), &status), "query a stream");
  require(status == CU_STREAM_CAPTURE_STATUS_NONE,
          "{}: cannot be captured in a CUDA graph, since its work depends on data on the host", op);
}

struct PinnedBuffer::Block {
  Block(size_t bytes, int device) : bytes(bytes), device(device), last_use(device) {
    const RelaxedCaptureScope relaxed;
    const ContextScope context(device);
    check(driver().allocate_pinned(&data, bytes, 0), "pin", fmt::format("{} bytes", bytes));
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { api.free_pinned(data); }

  const Driver& api = driver();
  size_t bytes;
  int device;
  Event last_use;
  void* data = nullptr;
};

namespace {

class Pool {
 public:
  using Block = PinnedBuffer::Block;

  // Never destroyed: at exit the driver may be gone already.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  std::unique_ptr<Block> take(size_t wanted, int device) {
    // Few sizes, so that batches of about the same size share a block.
    const size_t bytes = std::bit_ceil(std::max(wanted, kSmallestBlock));
    std::vector<std::unique_ptr<Block>> surplus;
    {
      const std::scoped_lock lock(mutex_);
      const auto fit = std::ranges::find_if(idle_, [&](const auto& block) {
        return block->device == device && block->bytes == bytes && block->last_use.has_passed();
      });
      if (fit != idle_.end()) return remove(fit);
      while (idle_bytes_ > kMostIdleBytes) surplus.push_back(remove(idle_.begin()));
    }
    for (auto& block : surplus) {
      block->last_use.wait();
      const RelaxedCaptureScope relaxed;
      const ContextScope context(block->device);  // A worker thread may have none.
      block.reset();
    }
    return std::make_unique<Block>(bytes, device);
  }

  void give_back(std::unique_ptr<Block> block) {
    const std::scoped_lock lock(mutex_);
    idle_bytes_ += block->bytes;
    idle_.push_back(std::move(block));
  }

 private:
  using Blocks = std::vector<std::unique_ptr<Block>>;

  static constexpr size_t kSmallestBlock = size_t{1} << 20;
  // Before the pool grows, it frees the blocks that have been idle longest, down to this.
  static constexpr size_t kMostIdleBytes = size_t{512} << 20;

  std::unique_ptr<Block> remove(Blocks::iterator position) {
    std::unique_ptr<Block> block = std::move(*position);
    idle_.erase(position);
    idle_bytes_ -= block->bytes;
    return block;
  }

  std::mutex mutex_;
  Blocks idle_;
  size_t idle_bytes_ = 0;
};

}  // namespace

PinnedBuffer::PinnedBuffer(size_t bytes, const Stream& stream)
    : stream_(stream), block_(Pool::instance().take(bytes, stream.device)) {}

PinnedBuffer::~PinnedBuffer() {
  try {
    block_->last_use.record(stream_);
    Pool::instance().give_back(std::move(block_));
  } catch (const std::exception&) {
    block_.reset();  // The driver is unusable, which the next call reports.
  }
}

uint8_t* PinnedBuffer::data() const { return static_cast<uint8_t*>(block_->data); }

}  // namespace keel::runtime
