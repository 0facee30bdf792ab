#include "jpeg/nvjpeg/backend.h"

#include <fmt/format.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "base/memo.h"
#include "base/parallel.h"
#include "jpeg/cuda/indexing.h"
#include "jpeg/nvjpeg/codec.h"
#include "jpeg/nvjpeg/orient.h"
#include "jpeg/vendor.h"
#include "runtime/call_stream.h"
#include "runtime/driver.h"

namespace keel::jpeg::nvjpeg {
namespace {

std::atomic<int64_t> hardware_images = 0;

using Failures = std::vector<std::pair<Job*, std::string>>;

// A GPU's codecs. Its threads take turns, since each further set would keep buffers of its own.
class Codecs {
 public:
  Failures decode(std::span<const Task> tasks, const runtime::Stream& stream) {
    Failures failures;
    const std::scoped_lock lock(mutex_);
    const runtime::ContextScope scope(stream.device);
    if (!software_) create();
    for (const int channels : {1, 3}) {
      std::vector<Task> for_hardware;
      std::vector<Task> for_software;
      for (const Task& task : tasks) {
        if (task.job->shape.channels != channels) continue;
        const bool fits = hardware_ && hardware_->supports(task.job->file);
        (fits ? for_hardware : for_software).push_back(task);
      }
      const int64_t count = std::ssize(for_hardware) + std::ssize(for_software);
      isolate_failures(
          std::span(for_hardware), [&](auto batch) { return hardware_->decode(batch, stream); },
          [&](const Task& task, const std::string&) { for_software.push_back(task); });
      hardware_images += count - std::ssize(for_software);
      isolate_failures(
          std::span(for_software), [&](auto batch) { return software_->decode(batch, stream); },
          [&](const Task& task, const std::string& cause) {
            failures.emplace_back(task.job, cause);
          });
    }
    return failures;
  }

 private:
  void create() {
    software_.emplace(Engine::kDefault);
    try {
      hardware_.emplace(Engine::kHardware);
    } catch (const std::runtime_error&) {
      hardware_.reset();  // Most GPUs have no engines, and containers often hide their driver.
    }
  }

  std::mutex mutex_;
  std::optional<Codec> software_;
  std::optional<Codec> hardware_;
};

// Never destroyed: at exit, the CUDA runtime inside nvJPEG may be gone first.
Codecs& codecs_of(int device) {
  static auto& codecs = *new Memo<int, std::shared_ptr<Codecs>>;
  return *codecs.get(device, [] { return std::make_shared<Codecs>(); });
}

class NvjpegDecoder final : public Decoder {
 public:
  NvjpegDecoder(int device, const Context& context)
      : context_(context), stream_(device, context_) {}

  std::optional<std::string> why_not(const Job& job) const override {
    if (auto reason = why_not_plain(job)) return reason;
    if (!job.header.has_huffman_tables) return "it has no Huffman tables";
    const Component& luma = job.header.components.front();
    if (luma.horizontal == 3 || luma.vertical > 2) {
      return fmt::format("nvJPEG takes no chroma subsampled by {} x {}", luma.horizontal,
                         luma.vertical);
    }
    return cuda::why_not_cuda(job);
  }

  // nvJPEG can begin only when it knows where the pixels go.
  void start(std::span<Job* const> jobs) override {
    api();
    for (Job* job : jobs) tasks_.push_back({.job = job, .pixels = nullptr});
  }

  void finish() override {
    if (tasks_.empty()) return;
    for (Task& task : tasks_) {
      const Job& job = *task.job;
      task.pixels = job.orientation == 1 ? job.image : stream_.allocate<uint8_t>(job.shape.bytes());
    }
    // The hardware engines write without waiting for the stream, whose queued work may still read
    // what this memory held before.
    wait_for(stream_);
    decode_and_check();
    for (const Task& task : tasks_) {
      if (task.job->orientation != 1 && !task.job->failure) orient(task.pixels, *task.job, stream_);
    }
  }

 private:
  // nvJPEG does not report damage. While one thread waits for it, another gives the files to our
  // own index kernel, which does.
  void decode_and_check() {
    std::vector<Job*> checked;
    for (const Task& task : tasks_) {
      if (!task.job->partial) checked.push_back(task.job);
    }
    std::optional<cuda::Indexing> check;
    if (!checked.empty()) {
      check.emplace(checked, cuda::Indexing::Purpose::kFindingDamage, stream_);
    }
    Failures failures;
    parallel_for(context_, check ? 2 : 1, [&](int64_t step, int /*worker*/) {
      if (step == 1) return check->start({});
      failures = codecs_of(stream_.device).decode(tasks_, stream_);
    });
    if (check) check->finish();
    for (auto& [job, cause] : failures) job->failure = std::move(cause);
  }

  Context context_;
  runtime::CallStream stream_;
  std::vector<Task> tasks_;
};

}  // namespace

int64_t hardware_image_count() { return hardware_images; }

std::unique_ptr<Decoder> make_decoder(int device, const Context& context) {
  return std::make_unique<NvjpegDecoder>(device, context);
}

}  // namespace keel::jpeg::nvjpeg
