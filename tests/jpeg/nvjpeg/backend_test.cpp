// The failures that a real nvJPEG cannot be made to have.
#include "jpeg/nvjpeg/backend.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "jpeg/nvjpeg/fake_nvjpeg.h"
#include "runtime/fake_driver/fake_driver.h"

namespace keel::jpeg::nvjpeg {
namespace {

using namespace fake_nvjpeg;
using testing::ElementsAre;

struct Request {
  char kind;
  int channels = 3;
};

// Each file's image of two pixels, or its failure. The GPU is busy at the start.
std::vector<std::string> decode_on(int device, const std::vector<Request>& requests) {
  std::vector<Job> jobs(requests.size());
  std::vector<Job*> pointers;
  std::vector<std::string> results(requests.size());
  for (size_t index = 0; index < requests.size(); ++index) {
    Job& job = *pointers.emplace_back(&jobs[index]);
    job.file = {reinterpret_cast<const uint8_t*>(&requests[index].kind), 1};
    job.partial = true;  // These files have no scan to check.
    job.header.height = 1;
    job.header.width = 2;
    job.shape = {requests[index].channels, 1, 2};
    results[index].assign(job.shape.bytes(), '-');
  }
  fake_driver::state().busy = true;
  const auto decoder = make_decoder(device, {});
  decoder->start(pointers);
  for (size_t index = 0; index < jobs.size(); ++index) {
    jobs[index].image = reinterpret_cast<uint8_t*>(results[index].data());
  }
  decoder->finish();
  EXPECT_FALSE(fake_driver::state().busy);
  for (size_t index = 0; index < jobs.size(); ++index) {
    results[index] = jobs[index].failure.value_or(results[index]);
  }
  return results;
}

TEST(NvjpegBackend, TheHardwareTakesWhatItSupportsOnceTheStreamIsIdle) {
  EXPECT_THAT(
      decode_on(0, {{kFitsHardware}, {kNeedsSoftware, 1}, {kFitsHardware, 1}, {kNeedsSoftware}}),
      ElementsAre("HHHHHH", "SS", "HH", "SSSSSS"));
}

TEST(NvjpegBackend, AGpuWithoutEnginesUsesTheSoftware) {
  EXPECT_THAT(decode_on(1, {{kFitsHardware}, {kNeedsSoftware}}), ElementsAre("SSSSSS", "SSSSSS"));
}

TEST(NvjpegBackend, AFailedBatchCostsOnlyTheFilesAtFault) {
  const int64_t before = hardware_image_count();
  EXPECT_THAT(
      decode_on(
          0,
          {{kFitsHardware}, {kBreaksBoth}, {kBreaksHardware}, {kFitsHardware}, {kNeedsSoftware}}),
      ElementsAre("HHHHHH", "nvJPEG failed on it: bad JPEG (status 3)", "SSSSSS", "HHHHHH",
                  "SSSSSS"));
  EXPECT_EQ(hardware_image_count(), before + 2);
}

}  // namespace
}  // namespace keel::jpeg::nvjpeg
