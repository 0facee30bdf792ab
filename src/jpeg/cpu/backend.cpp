#include "jpeg/cpu/backend.h"

#include <algorithm>
#include <functional>
#include <new>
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

void read_rows(Reader& reader, const Job& job, uint8_t* image) {
  const Box window = job.window_or_all();
  PlaneWriter writer(job, reader.start(), image);
  reader.skip_to(window.top, writer.band());
  for (int row = 0; row < window.height; row += PlaneWriter::kBandRows) {
    const int rows = std::min<int>(PlaneWriter::kBandRows, static_cast<int>(window.height) - row);
    reader.read(writer.band().first(rows));
    writer.write_band(row, rows);
  }
  reader.finish(writer.band());
}

// What libjpeg-turbo makes of a file's first scans, or of fewer if it gives up on one.
void salvage(uint8_t* image, const Job& job, int scans) {
  for (;;) {
    Reader reader(job, OnLoss::kFillIn, scans);
    try {
      return read_rows(reader, job, image);
    } catch (const BadFile&) {
      if (reader.finished_scans() == 0 || reader.finished_scans() >= scans) throw;
      scans = reader.finished_scans();
    }
  }
}

void decode_into(uint8_t* image, const Job& job) {
  try {
    Reader reader(job, OnLoss::kThrow, job.header.scan_count);
    read_rows(reader, job, image);
  } catch (const BadFile&) {
    if (!job.partial) throw;
    salvage(image, job, job.header.scan_count);
  }
}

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
      Job& job = *jobs_[task];
      try {
        fill_image(job);
      } catch (const BadFile& error) {
        job.failure = error.what();
      } catch (const std::bad_alloc&) {
        fail_to_decode_for_memory(job.header);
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

  Options options_;
  const Context& context_;
  std::vector<Job*> jobs_;
};

}  // namespace

std::unique_ptr<Decoder> make_decoder(const Options& options, const Context& context) {
  return std::make_unique<CpuDecoder>(options, context);
}

}  // namespace keel::jpeg::cpu
