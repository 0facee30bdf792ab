#include "jpeg/cpu/backend.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "base/parallel.h"
#include "jpeg/cpu/planes.h"
#include "jpeg/cpu/reader.h"

#if KEEL_WITH_CUDA
#include "runtime/transfer.h"
#endif

namespace keel::jpeg::cpu {
namespace {

// Entropy decoding goes by the byte and the rest by the pixel. A byte takes several pixels' time.
int64_t cost_of(const Job* job) { return 16 * std::ssize(job->file) + job->shape.bytes(); }

class CpuDecoder final : public Decoder {
 public:
  CpuDecoder(const Options& options, const Context& context)
      : options_(options), context_(context) {}

  std::optional<std::string> why_not(const Job& /*job*/) const override { return std::nullopt; }

  // Largest first, so that no thread is left alone with a large file at the end.
  void start(std::span<Job* const> jobs) override {
    jobs_.assign(jobs.begin(), jobs.end());
    std::ranges::sort(jobs_, std::greater(), cost_of);
  }

  void finish() override {
    parallel_for(context_, std::ssize(jobs_), [&](int64_t task, int /*worker*/) {
      try {
        fill_image(*jobs_[task]);
      } catch (const BadFile& error) {
        jobs_[task]->failure = error.what();
      }
    });
  }

 private:
  void fill_image(const Job& job) const {
#if KEEL_WITH_CUDA
    if (options_.device.kind == Device::Kind::kCuda) {
      const runtime::Stream stream{options_.device.index, context_.stream};
      const runtime::PinnedBuffer staged(job.shape.bytes(), stream);
      decode_into(staged.data(), job);
      runtime::copy_to_device(job.image, staged.data(), job.shape.bytes(), stream);
      return;
    }
#endif
    decode_into(job.image, job);
  }

  void decode_into(uint8_t* image, const Job& job) const {
    Reader reader(job.file, options_.limits);
    const int samples = reader.start(job.header, job.shape.channels);
    PlaneWriter writer(job, samples, image);
    for (int row = 0; row < job.header.height; row += PlaneWriter::kBandRows) {
      const int rows = std::min(PlaneWriter::kBandRows, job.header.height - row);
      reader.read(writer.band().first(rows));
      writer.write_band(row, rows);
    }
    reader.finish();
  }

  Options options_;
  const Context& context_;
  std::vector<Job*> jobs_;
};

}  // namespace

std::unique_ptr<Decoder> make_decoder(const Options& options, const Context& context) {
  return std::make_unique<CpuDecoder>(options, context);
}

}  // namespace keel::jpeg::cpu
