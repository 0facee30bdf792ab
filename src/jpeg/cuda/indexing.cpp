#include "jpeg/cuda/indexing.h"

#include <algorithm>
#include <utility>

#include "base/parallel.h"
#include "jpeg/cuda/source.h"
#include "jpeg/cuda/staging.h"
#include "jpeg/cuda/write_through.h"

namespace keel::jpeg::cuda {
namespace {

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

}  // namespace

Indexing::Indexing(std::span<Job* const> jobs, Purpose purpose, const runtime::CallStream& stream)
    : stream_(stream),
      jobs_(jobs.begin(), jobs.end()),
      kernel_(kernels_on(stream.device).index),
      plan_(plan_batch(jobs, choose_piece_bytes(jobs, stream.info().multiprocessors))),
      pinned_(plan_.uploaded_bytes, stream) {
  plan_.arguments.arena = stream.allocate<uint8_t>(
      purpose == Purpose::kDecoding ? plan_.arena_bytes : plan_.indexed_bytes);
}

void Indexing::start(const Context& threads) {
  const Arguments& arguments = plan_.arguments;
  upload_files(threads);
  stage_control_block(plan_, jobs_, host());
  upload(plan_.control_begin(), arguments.images.items.bytes);
  if (plan_.scans.empty()) return;
  const auto table_bytes = static_cast<unsigned>(plan_.most_tables * sizeof(SkimTables));
  kernel_.launch({plan_.index_tasks, kPiecesPerTask, table_bytes}, stream_, &arguments);
  runtime::copy_to_host(arguments.damaged.in(host()), arguments.damaged.in(arguments.arena),
                        jobs_.size(), stream_);
  flags_arrived_.emplace(stream_.device).record(stream_);
}

void Indexing::finish() {
  if (!flags_arrived_) return;
  flags_arrived_->wait();
  note_damage(plan_, jobs_, host());
}

void Indexing::upload(int64_t begin, int64_t end) const {
  runtime::copy_to_device(plan_.arguments.arena + begin, host() + begin, end - begin, stream_);
}

void Indexing::upload_files(const Context& threads) {
  constexpr int64_t kUploadedEarly = 1 << 20;  // So the bus works while a large file is staged.
  const std::vector<size_t> firsts = upload_runs(plan_, threads.threads);
  parallel_for(threads, std::ssize(firsts) - 1, [&](int64_t run, int /*worker*/) {
    int64_t uploaded = plan_.files[firsts[run]].begin;
    const Progress upload_early = [&](const uint8_t* end) {
      const int64_t staged = end - host();
      uploaded = std::min(uploaded, staged);
      if (staged < uploaded + kUploadedEarly) return;
      finish_writing_through();
      upload(std::exchange(uploaded, staged), staged);
    };
    for (size_t file = firsts[run]; file < firsts[run + 1]; ++file) {
      stage_file(plan_, file, *jobs_[file], host(), upload_early);
    }
    upload(uploaded, plan_.files[firsts[run + 1]].begin);
  });
}

}  // namespace keel::jpeg::cuda
