#include "jpeg/rocjpeg/backend.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/memo.h"
#include "base/parallel.h"
#include "jpeg/rocjpeg/api.h"
#include "jpeg/rocjpeg/rewrite.h"
#include "jpeg/vendor.h"

namespace keel::jpeg::rocjpeg {
namespace {

constexpr int kSmallestSide = 64;
constexpr int kLargestSide = 16384;  // An MI100 or MI200 stops at 4096, and fails the batch.
constexpr int kAlignment = 16;       // Of pitches and of heights.

// rocJPEG gives each image in flight a surface of at least 3840 x 2160, outside the caller's
// allocator. This many keep the 32 JPEG cores of an MI300X busy.
constexpr size_t kFilesPerCall = 32;

struct Task {
  Job* job = nullptr;
  std::vector<uint8_t> file;  // The parsed file points into it.
  std::unique_ptr<ParsedFile, Status (*)(ParsedFile*)> parsed{nullptr, api().destroy_parsed};
};

std::string cause_of(Status status) {
  return fmt::format("rocJPEG failed on it: {}", api().error_name(status));
}

Task parse(Job& job) {
  job.failure = find_loss(job);
  if (job.failure) return {.job = &job, .file = {}};
  Task task{.job = &job, .file = rewrite(job)};
  ParsedFile* parsed = nullptr;
  Status status = api().create_parsed(&parsed);
  task.parsed.reset(parsed);
  if (status == Status::kSuccess) status = api().parse(task.file.data(), task.file.size(), parsed);
  if (status != Status::kSuccess) job.failure = cause_of(status);
  return task;
}

// A GPU's decoder, which its threads take turns at. A failure to start is kept, since rocJPEG is
// slow to try and prints each time.
class Codec {
 public:
  explicit Codec(int device) {
    Handle* handle = nullptr;
    const Status status = api().create(Engine::kHardware, device, &handle);
    handle_.reset(handle);  // There is one to destroy after a failure too.
    if (status == Status::kSuccess) return;
    handle_.reset();
    fault_ = fmt::format("rocJPEG could not start on GPU {}: {}", device, api().error_name(status));
  }

  const std::optional<std::string>& fault() const { return fault_; }

  // Returns the cause if the batch failed.
  std::optional<std::string> decode(std::span<const Task> tasks) {
    std::vector<ParsedFile*> files;
    std::vector<Parameters> parameters;
    std::vector<Image> images;
    for (const Task& task : tasks) {
      files.push_back(task.parsed.get());
      const Shape buffer = planes_of(*task.job).buffer;
      images.push_back(planar_image<Image>(task.job->image, buffer));
      parameters.push_back({buffer.channels == 1 ? Format::kLuma : Format::kPlanarYuv});
    }
    const std::scoped_lock lock(mutex_);
    const Status status =
        api().decode_batch(handle_.get(), files.data(), static_cast<int>(tasks.size()),
                           parameters.data(), images.data());
    return status == Status::kSuccess ? std::nullopt : std::optional(cause_of(status));
  }

 private:
  std::unique_ptr<Handle, Status (*)(Handle*)> handle_{nullptr, api().destroy};
  std::optional<std::string> fault_;
  std::mutex mutex_;
};

// Never destroyed: at exit, HIP may be gone first.
Codec& codec_of(int device) {
  static auto& codecs = *new Memo<int, std::shared_ptr<Codec>>;
  return *codecs.get(device, [&] { return std::make_shared<Codec>(device); });
}

bool has_library() {
  try {
    api();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

class RocjpegDecoder final : public Decoder {
 public:
  RocjpegDecoder(const Options& options, const Context& context)
      : context_(context),
        device_(options.device.index),
        is_required_(options.backend == Backend::kRocjpeg),
        is_missing_(!is_required_ && !has_library()) {}

  std::optional<std::string> why_not(const Job& job) const override {
    if (is_missing_) return "rocJPEG from ROCm 7 or later was not found";
    const Header& header = job.header;
    const auto [shorter, longer] = std::minmax(header.width, header.height);
    if (shorter < kSmallestSide || longer > kLargestSide) {
      return fmt::format("rocJPEG takes sides of {} to {} pixels, and it is {} x {}", kSmallestSide,
                         kLargestSide, header.width, header.height);
    }
    if (auto reason = why_not_plain(job)) return reason;
    const Component& luma = header.components.front();
    if (luma.horizontal > 2 || luma.vertical > 2) {
      return fmt::format("rocJPEG takes no chroma subsampled by {} x {}", luma.horizontal,
                         luma.vertical);
    }
    return why_not_baseline(header);
  }

  void start(std::span<Job* const> jobs) override {
    codec_ = &codec_of(device_);
    if (const auto& fault = codec_->fault()) {
      if (is_required_) fail("torchkeel: {}", *fault);
      for (Job* job : jobs) job->failure = fault;
      return;
    }
    tasks_.resize(jobs.size());
    parallel_for(context_, std::ssize(jobs),
                 [&](int64_t index, int /*worker*/) { tasks_[index] = parse(*jobs[index]); });
    std::erase_if(tasks_, [](const Task& task) { return task.job->failure.has_value(); });
  }

  void finish() override {
    if (tasks_.empty()) return;
    // Work queued on the caller's stream may still read what this memory held before.
    if (const int error = api().wait_for_stream(context_.stream); error != 0) {
      fail("torchkeel: could not wait for a stream of GPU {}: HIP error {}", device_, error);
    }
    for (size_t first = 0; first < tasks_.size(); first += kFilesPerCall) {
      isolate_failures(
          std::span(tasks_).subspan(first, std::min(kFilesPerCall, tasks_.size() - first)),
          [&](auto batch) { return codec_->decode(batch); },
          [](const Task& task, const std::string& cause) { task.job->failure = cause; });
    }
  }

 private:
  Context context_;
  int device_;
  bool is_required_;
  bool is_missing_;
  Codec* codec_ = nullptr;
  std::vector<Task> tasks_;
};

}  // namespace

Planes planes_of(const Job& job) {
  const Header& header = job.header;
  const auto padded = [](int side) { return static_cast<int>(round_up(side, kAlignment)); };
  const int count = std::min(job.shape.channels, static_cast<int>(header.components.size()));
  return {.buffer = {count, padded(header.height), padded(header.width)},
          .image = {job.shape.channels, header.height, header.width},
          .horizontal = header.components.front().horizontal,
          .vertical = header.components.front().vertical,
          .orientation = job.orientation};
}

std::unique_ptr<Decoder> make_decoder(const Options& options, const Context& context) {
  return std::make_unique<RocjpegDecoder>(options, context);
}

}  // namespace keel::jpeg::rocjpeg
