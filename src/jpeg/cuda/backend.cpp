#include "jpeg/cuda/backend.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "base/memo.h"
#include "base/parallel.h"
#include "jit/modules.h"
#include "jpeg/cuda/painting.h"
#include "jpeg/cuda/plan.h"
#include "jpeg/cuda/source.h"
#include "jpeg/cuda/staging.h"
#include "runtime/call_stream.h"
#include "runtime/device_info.h"
#include "runtime/transfer.h"

namespace keel::jpeg::cuda {
namespace {

struct Kernels {
  runtime::Kernel index;
  runtime::Kernel blocks;
  runtime::Kernel transform;
  runtime::Kernel color;
};

Kernels kernels_on(int device) {
  static Memo<int, Kernels> kernels;
  return kernels.get(device, [&] {
    const runtime::Module module =
        jit::module_of(decoder_source(runtime::device_info(device)), device);
    return Kernels{module.kernel(kIndexKernel), module.kernel(kBlocksKernel),
                   module.kernel(kTransformKernel), module.kernel(kColorKernel)};
  });
}

// Runs of files that one thread stages and uploads, as the index of each run's first file. Threads
// queue for the driver, so there are few runs, but enough for the first copies to start early.
std::vector<size_t> upload_runs(const Plan& plan, int threads) {
  constexpr int64_t kShortest = 256 << 10;
  constexpr int64_t kLongest = 2 << 20;
  const int64_t bytes = std::clamp(plan.control_begin() / threads, kShortest, kLongest);
  std::vector<size_t> firsts{0};
  for (size_t file = 1; file < plan.files.size(); ++file) {
    const bool is_long = plan.files[file].begin - plan.files[firsts.back()].begin >= bytes;
    if (is_long || file + 1 == plan.files.size()) firsts.push_back(file);
  }
  return firsts;
}

class CudaDecoder final : public Decoder {
 public:
  CudaDecoder(int device, const Context& context) : context_(context), stream_(device, context_) {}

  std::optional<std::string> why_not(const Job& job) const override { return why_not_cuda(job); }

  Box window_around(const Header& header, const Box& needed) const override {
    return in_whole_runs(header, needed);
  }

  void start(std::span<Job* const> jobs) override {
    if (jobs.empty()) return;
    jobs_.assign(jobs.begin(), jobs.end());
    kernels_ = kernels_on(stream_.device);
    const int multiprocessors = stream_.info().multiprocessors;
    plan_ = plan_batch(jobs, choose_piece_bytes(jobs, multiprocessors));
    Arguments& arguments = plan_.arguments;
    arguments.arena = stream_.allocate<uint8_t>(plan_.arena_bytes);
    host_ = pinned_.emplace(plan_.uploaded_bytes, stream_).data();

    upload_files();
    stage_control_block(plan_, jobs_, host_);
    upload(plan_.control_begin(), arguments.images.items.bytes);
    if (plan_.scans.empty()) return;
    const auto table_bytes = static_cast<unsigned>(plan_.most_tables * sizeof(SkimTables));
    kernels_.index.launch({plan_.index_tasks, kPiecesPerTask, table_bytes}, stream_, &arguments);
    runtime::copy_to_host(arguments.damaged.in(host_), arguments.damaged.in(arguments.arena),
                          jobs_.size(), stream_);
    flags_arrived_.emplace(stream_.device).record(stream_);
    kernels_.blocks.launch({plan_.block_tasks, kBlocksPerTask}, stream_, &arguments);
  }

  void finish() override {
    if (jobs_.empty()) return;
    finish_progressive_files();
    stage_images(plan_, jobs_, host_);
    upload(plan_.arguments.images.items.bytes, plan_.uploaded_bytes);
    kernels_.color.launch({plan_.color_tasks, kColorThreads}, stream_, &plan_.arguments);

    if (!flags_arrived_) return;
    flags_arrived_->wait();
    note_damage(plan_, jobs_, host_);
  }

 private:
  void upload(int64_t begin, int64_t end) const {
    runtime::copy_to_device(plan_.arguments.arena + begin, host_ + begin, end - begin, stream_);
  }

  void upload_files() {
    const std::vector<size_t> firsts = upload_runs(plan_, context_.threads);
    parallel_for(context_, std::ssize(firsts) - 1, [&](int64_t run, int) {
      for (size_t file = firsts[run]; file < firsts[run + 1]; ++file) {
        stage_file(plan_, file, *jobs_[file], host_);
      }
      upload(plan_.files[firsts[run]].begin, plan_.files[firsts[run + 1]].begin);
    });
  }

  // While the GPU works on the other files. The longest go first, so that no thread is left alone
  // with one at the end.
  void finish_progressive_files() {
    std::vector<Plan::CoefficientSlot>& slots = plan_.progressive_files;
    if (slots.empty()) return;
    std::ranges::sort(slots, std::greater(),
                      [&](auto& slot) { return jobs_[slot.file]->file.size(); });
    parallel_for(context_, std::ssize(slots), [&](int64_t task, int /*worker*/) {
      const auto [file, begin, bytes] = slots[task];
      const runtime::PinnedBuffer staged(bytes, stream_);
      stage_coefficients(*jobs_[file], staged.data());
      runtime::copy_to_device(plan_.arguments.arena + begin, staged.data(), bytes, stream_);
    });
    kernels_.transform.launch({plan_.transform_tasks, kBlocksPerTask}, stream_, &plan_.arguments);
  }

  Context context_;
  runtime::CallStream stream_;
  std::vector<Job*> jobs_;
  Kernels kernels_;
  Plan plan_;
  std::optional<runtime::PinnedBuffer> pinned_;
  uint8_t* host_ = nullptr;  // Mirrors the uploaded part of the arena.
  std::optional<runtime::Event> flags_arrived_;
};

}  // namespace

std::unique_ptr<Decoder> make_decoder(int device, const Context& context) {
  return std::make_unique<CudaDecoder>(device, context);
}

}  // namespace keel::jpeg::cuda
