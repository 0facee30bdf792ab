// The public functions: read the headers, share the files between a GPU back end and the CPU, and
// keep both busy.
#include "keel/jpeg.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <utility>

#include "base/arithmetic.h"
#include "base/backend.h"
#include "base/error.h"
#include "base/parallel.h"
#include "jpeg/cpu/backend.h"
#include "jpeg/decode_boxes.h"
#include "jpeg/decoder.h"
#include "jpeg/loss.h"
#include "jpeg/markers.h"
#include "jpeg/orientation.h"
#include "jpeg/rocjpeg/backend.h"

#if KEEL_WITH_CUDA
#include "jpeg/cuda/backend.h"
#include "jpeg/nvjpeg/backend.h"
#include "runtime/call_stream.h"
#include "runtime/green_context.h"
#include "runtime/transfer.h"
#endif

namespace keel::jpeg {
namespace {

// A header takes about a microsecond, and waking a thread takes several.
constexpr int64_t kHeadersPerTask = 16;

// In the order of their enumerations.
constexpr std::array kBackendNames{"auto", "cpu", "cuda", "nvjpeg", "rocjpeg"};
constexpr std::array kProcessNames{"baseline", "extended", "progressive", "lossless"};
constexpr std::array kColorSpaceNames{"gray", "YCbCr", "RGB", "CMYK", "YCCK", "unknown"};

const char* name_in(const auto& names, auto value) { return names.at(static_cast<size_t>(value)); }

bool is_gpu(Device device) { return device.kind == Device::Kind::kCuda; }

void validate(std::string_view op, const Options& options) {
  require(options.limits.pixels >= 1, "{}: max_pixels must be at least 1, got {}", op,
          options.limits.pixels);
  require(options.limits.scans >= 1, "{}: max_scans must be at least 1, got {}", op,
          options.limits.scans);
  require(is_gpu(options.device) || options.backend == Backend::kAuto ||
              options.backend == Backend::kCpu,
          "{}: the {} back end needs a GPU as the device, got the CPU", op,
          name_in(kBackendNames, options.backend));
  const bool needs_amd = options.backend == Backend::kRocjpeg;
  require(options.backend == Backend::kAuto || options.backend == Backend::kCpu ||
              needs_amd == options.amd,
          "{}: the {} back end needs an {} GPU as the device, got an {} one", op,
          name_in(kBackendNames, options.backend), needs_amd ? "AMD" : "NVIDIA",
          options.amd ? "AMD" : "NVIDIA");
  if (!KEEL_WITH_CUDA && is_gpu(options.device) && !options.amd) {
    reject_without_cuda(op, options.device);
  }
}

// The back end that is offered every file.
Backend first_choice(const Options& options) {
  if (options.backend != Backend::kAuto) return options.backend;
  if (!is_gpu(options.device)) return Backend::kCpu;
  return options.amd ? Backend::kRocjpeg : Backend::kCuda;
}

// Null if the first choice is the CPU.
std::unique_ptr<Decoder> make_gpu_decoder(std::string_view op, const Options& options,
                                          const Context& context) {
  switch (first_choice(options)) {
    case Backend::kCpu:
      return nullptr;
    case Backend::kRocjpeg:
      return rocjpeg::make_decoder(options, context);
#if KEEL_WITH_CUDA
    case Backend::kCuda:
      return cuda::make_decoder(options.device.index, context);
    case Backend::kNvjpeg:
      return nvjpeg::make_decoder(options.device.index, context);
#endif
    default:
      throw std::invalid_argument(fmt::format("{}: this build has no {} back end", op,
                                              name_in(kBackendNames, first_choice(options))));
  }
}

int channels_of(const Header& header, Mode mode) {
  const int components = static_cast<int>(header.components.size());
  const bool is_transformed =
      header.color_space == ColorSpace::kYCbCr || header.color_space == ColorSpace::kYcck;
  if (header.process == Process::kLossless && is_transformed) {
    refuse("it is lossless in {}, which is not supported",
           name_in(kColorSpaceNames, header.color_space));
  }
  if (mode == Mode::kUnchanged) return components;
  if (header.color_space == ColorSpace::kUnknown) {
    refuse("its {} components are in no known colour space, so the mode must be UNCHANGED",
           components);
  }
  return mode == Mode::kGray ? 1 : 3;
}

// Sets the outcome's error if the file has no job.
void prepare(File file, const Options& options, Job& job, Outcome& outcome) {
  try {
    job.file = file;
    job.header = parse_header(file, options.limits);
    job.partial = options.partial;
    if (!job.partial && !job.header.loss.empty()) refuse_loss(job.header.loss);
    job.orientation = options.apply_exif_orientation ? job.header.orientation : 1;
    job.shape = {channels_of(job.header, options.mode), job.header.height, job.header.width};
    if (is_transposed(job.orientation)) std::swap(job.shape.height, job.shape.width);
  } catch (const BadFile& error) {
    outcome.error = error.what();
  }
}

void choose_backend(const Job& job, const Decoder* gpu, const Options& options, Outcome& outcome) {
  if (gpu == nullptr || outcome.error) return;
  if (auto reason = gpu->why_not(job)) {
    outcome.declined = std::move(*reason);
  } else {
    outcome.backend = first_choice(options);
  }
}

void check_box(const Box& box, const Shape& shape) {
  const auto [top, left, height, width] = box;
  require(top >= 0 && height > 0 && height <= shape.height - top && left >= 0 && width > 0 &&
              width <= shape.width - left,
          "decode_resized: a crop must lie within its image of height {} and width {}, got (top, "
          "left, height, width) = ({}, {}, {}, {})",
          shape.height, shape.width, top, left, height, width);
}

// Returns where the box lies in the job's new image. With no GPU decoder, it is all of it.
Box narrow_to(const Box& box, const Decoder* gpu, Job& job) {
  const Header& header = job.header;
  const Box needed = window_of(box, job.orientation, header.width, header.height);
  job.window = gpu == nullptr ? needed : gpu->window_around(header, needed);
  const Box made = box_of(*job.window, job.orientation, header.width, header.height);
  job.shape.height = static_cast<int>(made.height);
  job.shape.width = static_cast<int>(made.width);
  return {box.top - made.top, box.left - made.left, box.height, box.width};
}

class Batch {
 public:
  Batch(std::span<const File> files, const Options& options, const Context& context)
      : options_(options), context_(context), jobs_(files.size()), outcomes_(files.size()) {
    const int64_t count = std::ssize(files);
    parallel_for(context, ceil_div(count, kHeadersPerTask), [&](int64_t task, int /*worker*/) {
      const int64_t end = std::min((task + 1) * kHeadersPerTask, count);
      for (int64_t i = task * kHeadersPerTask; i < end; ++i) {
        prepare(files[i], options, jobs_[i], outcomes_[i]);
      }
    });
  }

  std::vector<Shape> shapes() const {
    std::vector<Shape> shapes(jobs_.size());
    std::ranges::transform(jobs_, shapes.begin(), &Job::shape);
    return shapes;
  }

  // With no boxes, every image is whole.
  std::vector<Outcome> decode(std::span<const Box> boxes, const AllocatePart& allocate,
                              const AllocatePlanes& allocate_planes) && {
    std::vector<Job*> gpu_jobs;
    std::vector<Job*> cpu_jobs;
    std::vector<Box> narrowed(jobs_.size());
    const auto gpu = make_gpu_decoder("decode_jpeg", options_, context_);
    for (size_t i = 0; i < jobs_.size(); ++i) {
      choose_backend(jobs_[i], gpu.get(), options_, outcomes_[i]);
      if (outcomes_[i].error) continue;
      const bool is_for_cpu = outcomes_[i].backend == Backend::kCpu;
      (is_for_cpu ? cpu_jobs : gpu_jobs).push_back(&jobs_[i]);
      if (boxes.empty()) continue;
      check_box(boxes[i], jobs_[i].shape);
      narrowed[i] = narrow_to(boxes[i], is_for_cpu ? nullptr : gpu.get(), jobs_[i]);
    }

    if (!gpu_jobs.empty()) gpu->start(gpu_jobs);
    for (size_t i = 0; i < jobs_.size(); ++i) {
      if (outcomes_[i].error) continue;
      jobs_[i].image = outcomes_[i].backend == Backend::kRocjpeg
                           ? allocate_planes(i, rocjpeg::planes_of(jobs_[i]))
                           : allocate(i, jobs_[i].shape, narrowed[i]);
    }
    decode_on_cpu(cpu_jobs);
    if (!gpu_jobs.empty()) gpu->finish();
    const std::vector<Job*> failed = take_back_failures(gpu_jobs);
    if (options_.amd) {
      for (Job* job : failed) job->image = allocate(job - jobs_.data(), job->shape, {});
    }
    decode_on_cpu(failed);
    return std::move(outcomes_);
  }

 private:
  Outcome& outcome_of(const Job* job) { return outcomes_[job - jobs_.data()]; }

  void decode_on_cpu(std::span<Job* const> jobs) {
    if (jobs.empty()) return;
    Options options = options_;
    if (options.amd) options.device = {};  // Its images stay on the host.
    const auto decoder = cpu::make_decoder(options, context_);
    decoder->start(jobs);
    decoder->finish();
    for (Job* job : jobs) outcome_of(job).error = std::move(job->failure);
  }

  std::vector<Job*> take_back_failures(std::span<Job* const> jobs) {
    std::vector<Job*> failed;
    for (Job* job : jobs) {
      if (!job->failure) continue;
      outcome_of(job).backend = Backend::kCpu;
      outcome_of(job).declined = std::move(*job->failure);
      job->failure.reset();
      failed.push_back(job);
    }
    return failed;
  }

  const Options& options_;
  const Context& context_;
  std::vector<Job> jobs_;
  std::vector<Outcome> outcomes_;
};

std::vector<Outcome> decode_batch(std::span<const File> files, std::span<const Box> boxes,
                                  const Options& options, const AllocatePart& allocate,
                                  const Context& context, const AllocatePlanes& allocate_planes) {
  validate("decode_jpeg", options);
  require(!options.amd || allocate_planes,
          "decode_jpeg: an AMD GPU needs allocate_planes, got none");
  Context lent = context;
#if KEEL_WITH_CUDA
  if (is_gpu(options.device) && !options.amd) {
    const runtime::Stream stream{options.device.index, context.stream};
    runtime::require_no_capture("decode_jpeg", stream);
    if (runtime::is_green_default_stream(stream))
      lent.threads = 1;  // No other thread can reach it.
  }
#endif
  return Batch(files, options, lent).decode(boxes, allocate, allocate_planes);
}

}  // namespace

std::vector<Outcome> decode(std::span<const File> files, const Options& options,
                            const AllocateImage& allocate, const Context& context,
                            const AllocatePlanes& allocate_planes) {
  const auto allocate_whole = [&](size_t index, const Shape& shape, const Box& /*box*/) {
    return allocate(index, shape);
  };
  return decode_batch(files, {}, options, allocate_whole, context, allocate_planes);
}

std::vector<Outcome> decode_boxes(std::span<const File> files, std::span<const Box> boxes,
                                  const Options& options, const AllocatePart& allocate,
                                  const Context& context) {
  return decode_batch(files, boxes, options, allocate, context, {});
}

std::vector<Shape> measure(std::span<const File> files, const Options& options,
                           const Context& context) {
  return Batch(files, options, context).shapes();
}

Info inspect(File file, const Options& options) {
  validate("jpeg_info", options);
  const Context context;
  Job job;
  Info info;
  prepare(file, options, job, info.outcome);
  choose_backend(job, make_gpu_decoder("jpeg_info", options, context).get(), options, info.outcome);
  if (info.outcome.error) return info;

  const Header& header = job.header;
  info.shape = job.shape;
  info.process = name_in(kProcessNames, header.process);
  info.color_space = name_in(kColorSpaceNames, header.color_space);
  info.arithmetic = header.arithmetic;
  info.precision = header.precision;
  info.orientation = header.orientation;
  info.scans = header.scan_count;
  for (const Component& component : header.components) {
    info.sampling.emplace_back(component.horizontal, component.vertical);
  }
  return info;
}

}  // namespace keel::jpeg
