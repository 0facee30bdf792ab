#include "jpeg/nvjpeg/codec.h"

#include <utility>
#include <vector>

#include "base/error.h"
#include "base/out_of_memory.h"
#include "jpeg/vendor.h"
#include "runtime/transfer.h"

namespace keel::jpeg::nvjpeg {
namespace {

void check(Status status) {
  if (status == Status::kOutOfMemory) fail_for_memory("could not start nvJPEG");
  if (status != Status::kSuccess) fail("torchkeel: could not start nvJPEG: {}", describe(status));
}

// By default nvJPEG repeats chroma samples, which takes it far from libjpeg-turbo at sharp edges.
unsigned creation_flags() {
  std::pair<int, int> version;
  check(api().get_property(Property::kMajorVersion, &version.first));
  check(api().get_property(Property::kMinorVersion, &version.second));
  return version >= std::pair(12, 1) ? kInterpolateChroma : 0;
}

}  // namespace

Codec::Codec(Engine engine) {
  Handle* handle = nullptr;
  check(api_.create(engine, nullptr, nullptr, creation_flags(), &handle));
  handle_.reset(handle);
  State* state = nullptr;
  check(api_.create_state(handle, &state));
  state_.reset(state);
  ParsedFile* parsed = nullptr;
  check(api_.create_parsed(handle, &parsed));
  parsed_.reset(parsed);
}

bool Codec::supports(File file) const {
  int verdict = -1;
  return api_.parse_header(handle_.get(), file.data(), file.size(), parsed_.get()) ==
             Status::kSuccess &&
         api_.check_support(handle_.get(), parsed_.get(), &verdict) == Status::kSuccess &&
         verdict == 0;
}

std::optional<std::string> Codec::decode(std::span<const Task> tasks,
                                         const runtime::Stream& stream) {
  std::vector<const uint8_t*> files;
  std::vector<size_t> sizes;
  std::vector<Image> images;
  for (const Task& task : tasks) {
    const Job& job = *task.job;
    files.push_back(job.file.data());
    sizes.push_back(job.file.size());
    const Shape unturned{job.shape.channels, job.header.height, job.header.width};
    images.push_back(planar_image<Image>(task.pixels, unturned));
  }
  const Format format = tasks.front().job->shape.channels == 1 ? Format::kLuma : Format::kPlanarRgb;

  // This also resets the state after a batch that failed.
  Status status = api_.begin_batch(handle_.get(), state_.get(), static_cast<int>(tasks.size()),
                                   /*threads=*/1, format);
  if (status == Status::kSuccess) {
    status = api_.decode_batch(handle_.get(), state_.get(), files.data(), sizes.data(),
                               images.data(), stream.handle);
  }
  wait_for(stream);
  if (status == Status::kSuccess) return std::nullopt;
  return fmt::format("nvJPEG failed on it: {}", describe(status));
}

void wait_for(const runtime::Stream& stream) {
  runtime::Event done(stream.device);
  done.record(stream);
  done.wait();
}

}  // namespace keel::jpeg::nvjpeg
