// The host's vector code for entropy-coded data, on each instruction set.
#include <random>

#include "base/each_target.h"
#include "jpeg/cuda/decode_on_host.h"
#include "jpeg/huffman/copy_data.h"

namespace keel::jpeg::cuda {
namespace {

KEEL_ON_EACH_TARGET(JpegEntropyData);

TEST_P(JpegEntropyData, StuffingIsRemovedAtAnyDensityUpToTheFirstMarker) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 400; ++trial) {
    std::vector<uint8_t> plain(random() % 600);
    std::vector<uint8_t> stuffed;
    for (uint8_t& byte : plain) {
      byte = random() % (1 + trial % 40) == 0 ? 0xff : random();
      stuffed.push_back(byte);
      if (byte == 0xff) stuffed.push_back(0);
    }
    const size_t following = random() % 200;
    stuffed.insert(stuffed.end(), {0xff, 0xff, 0xd3});
    stuffed.resize(stuffed.size() + following, 0xff);

    File data = stuffed;
    std::vector<uint8_t> stream(stuffed.size());
    uint8_t* end = stream.data();
    ASSERT_EQ(copy_to_marker(data, end).marker, 0xd3);
    ASSERT_EQ(data.size(), following);
    ASSERT_EQ(std::vector(stream.data(), end), plain);
  }
}

TEST_P(JpegEntropyData, ProgressiveFilesHaveLibjpegsPixels) {
  std::mt19937 random(2);
  for (const int quality : {20, 80, 100}) {
    const std::string file = examples::encode(
        {.scans = examples::Scans::kProgressive,
         .width = 70,
         .height = 40,
         .quality = quality,
         .grey_level = [&](int x, int /*y*/) { return random() % (1 + x * x / 20); }});
    Job job = job_of(file);
    Pixels image(job.shape.bytes());
    job.image = image.data();
    decode_on_host(std::array{&job}, 64);
    EXPECT_EQ(image, decode_on_cpu(file, Mode::kRgb)) << quality;
  }
}

}  // namespace
}  // namespace keel::jpeg::cuda
