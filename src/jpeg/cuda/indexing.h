// The first part of decoding a batch: its upload and the index kernel, which finds any damage.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "jpeg/cuda/plan.h"
#include "runtime/call_stream.h"
#include "runtime/transfer.h"

namespace keel::jpeg::cuda {

class Indexing {
 public:
  enum class Purpose : uint8_t { kDecoding, kFindingDamage };

  // Plans and allocates. There is at least one job, and the jobs and the stream outlive this.
  Indexing(std::span<Job* const> jobs, Purpose purpose, const runtime::CallStream& stream);

  // Queues the work, and waits for nothing. Any thread may call it, and `threads` stage the files.
  void start(const Context& threads);

  // Waits for the kernel, and sets the failure of each job that it has flagged.
  void finish();

  const Plan& plan() const { return plan_; }
  std::span<Job* const> jobs() const { return jobs_; }
  uint8_t* host() const { return pinned_.data(); }  // Mirrors the uploaded part of the arena.
  void upload(int64_t begin, int64_t end) const;

 private:
  void upload_files(const Context& threads);

  const runtime::CallStream& stream_;
  std::vector<Job*> jobs_;
  runtime::Kernel kernel_;
  Plan plan_;
  runtime::PinnedBuffer pinned_;
  std::optional<runtime::Event> flags_arrived_;
};

}  // namespace keel::jpeg::cuda
