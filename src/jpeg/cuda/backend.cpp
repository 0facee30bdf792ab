#include "jpeg/cuda/backend.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "base/parallel.h"
#include "jpeg/cuda/indexing.h"
#include "jpeg/cuda/painting.h"
#include "jpeg/cuda/source.h"
#include "jpeg/cuda/staging.h"

namespace keel::jpeg::cuda {
namespace {

class CudaDecoder final : public Decoder {
 public:
  CudaDecoder(int device, const Context& context) : context_(context), stream_(device, context_) {}

  std::optional<std::string> why_not(const Job& job) const override { return why_not_cuda(job); }

  Box window_around(const Header& header, const Box& needed) const override {
    return in_whole_runs(header, needed);
  }

  void start(std::span<Job* const> jobs) override {
    if (jobs.empty()) return;
    kernels_ = kernels_on(stream_.device);
    indexing_.emplace(jobs, Indexing::Purpose::kDecoding, stream_).start(context_);
    const Plan& plan = indexing_->plan();
    if (plan.scans.empty()) return;
    kernels_.blocks.launch({plan.block_tasks, kBlocksPerTask}, stream_, &plan.arguments);
  }

  void finish() override {
    if (!indexing_) return;
    const Plan& plan = indexing_->plan();
    finish_progressive_files(plan, indexing_->jobs());
    stage_images(plan, indexing_->jobs(), indexing_->host());
    indexing_->upload(plan.arguments.images.items.bytes, plan.uploaded_bytes);
    kernels_.color.launch({plan.color_tasks, kColorThreads}, stream_, &plan.arguments);
    indexing_->finish();
  }

 private:
  // While the GPU works on the other files. The longest go first, so that no thread is left alone
  // with one at the end.
  void finish_progressive_files(const Plan& plan, std::span<Job* const> jobs) {
    std::vector<Plan::CoefficientSlot> slots = plan.progressive_files;
    if (slots.empty()) return;
    std::ranges::sort(slots, std::greater(),
                      [&](auto& slot) { return jobs[slot.file]->file.size(); });
    parallel_for(context_, std::ssize(slots), [&](int64_t task, int /*worker*/) {
      const auto [file, begin, bytes] = slots[task];
      const runtime::PinnedBuffer staged(bytes, stream_);
      stage_coefficients(*jobs[file], staged.data());
      runtime::copy_to_device(plan.arguments.arena + begin, staged.data(), bytes, stream_);
    });
    kernels_.transform.launch({plan.transform_tasks, kBlocksPerTask}, stream_, &plan.arguments);
  }

  Context context_;
  runtime::CallStream stream_;
  Kernels kernels_;
  std::optional<Indexing> indexing_;
};

}  // namespace

std::unique_ptr<Decoder> make_decoder(int device, const Context& context) {
  return std::make_unique<CudaDecoder>(device, context);
}

}  // namespace keel::jpeg::cuda
