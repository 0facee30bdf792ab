// The host's vector code for entropy-coded data, on each instruction set.
#include <random>
#include <utility>

#include "base/each_target.h"
#include "jpeg/cuda/decode_on_host.h"
#include "jpeg/cuda/unstuff.h"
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
    const size_t enough = trial % 3 == 0 ? SIZE_MAX : 1 + random() % 200;
    int marker = kNoMarker;
    while (marker == kNoMarker && !data.empty()) marker = copy_to_marker(data, end, enough).marker;
    ASSERT_EQ(marker, 0xd3);
    ASSERT_EQ(data.size(), following);
    ASSERT_EQ(std::vector(stream.data(), end), plain);
  }
}

TEST_P(JpegEntropyData, TheShortestHoleIsNoticedWhereverItLies) {
  for (size_t before = 0; before < 130; ++before) {
    for (const size_t after : {0, 1, 200}) {
      std::vector<uint8_t> bytes(before + 256 + after, 1);
      std::fill_n(&bytes[before], 256, 0);
      File data = bytes;
      std::vector<uint8_t> stream(bytes.size());
      uint8_t* end = stream.data();
      ASSERT_TRUE(copy_to_marker(data, end).saw_zeros) << before << ", " << after;
    }
  }
}

// The stream of a scan whose data is `bytes`, as the GPU gets it, and the byte at which each
// interval ends.
std::pair<std::string, std::vector<size_t>> unstuffed(const std::string& bytes, int intervals) {
  const std::string file = examples::encode({});
  const File data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  std::vector<uint8_t> stream(bytes.size() + kStreamPadding);
  std::vector<Interval> found(intervals + 1);
  std::string uploaded;
  const auto upload = [&](const uint8_t* end) {
    uploaded.resize(std::min<size_t>(uploaded.size(), end - stream.data()));
    uploaded.append(&std::as_const(stream)[uploaded.size()], end);
  };
  const Samples samples =
      unstuff(job_of(file).header.scans[0], data, stream.data(), found, 512, upload);
  std::vector<size_t> ends;
  for (int i = 1; i <= intervals; ++i) ends.push_back(found[i].first_bit / 8);
  for (unsigned i = 0; i < ends.back() / Samples::kStride; ++i) {
    EXPECT_EQ(samples[i], load_in_stream_order(&stream[Samples::place_of(i)])) << i;
  }
  EXPECT_LT(ends.back() - uploaded.size(), Samples::kStride);
  upload(&stream[ends.back()]);
  return {uploaded, ends};
}

TEST_P(JpegEntropyData, EscapesMarkersAndHolesMayCrossFromPartToPart) {
  using namespace std::string_literals;
  std::mt19937 random(1);
  std::string plain(kUnstuffedAtOnce + 2000, 0);
  for (char& byte : plain) byte = static_cast<char>(1 + random() % 254);
  for (const size_t back : {0, 1, 2, 3, 4, 100, 256, 400, 511}) {
    SCOPED_TRACE(back);
    const std::string head = plain.substr(0, kUnstuffedAtOnce - back);
    const std::string tail = plain.substr(head.size());
    const auto with = [&](std::string middle) { return middle.insert(0, head).append(tail); };
    const auto ended = [&](const std::string& middle) { return with(middle) + "\xFF\xD9"; };
    const std::vector both{head.size(), plain.size()};
    EXPECT_EQ(unstuffed(ended("\xFF\0\xFF\0"s), 1).first, with("\xFF\xFF"));
    EXPECT_EQ(unstuffed(ended("\xFF\xFF\xD0"), 2), std::pair(plain, both));
    EXPECT_EQ(unstuffed(ended(std::string(512, 0)), 1).first, head);
    EXPECT_EQ(unstuffed(ended(std::string(512, 0) + "\xFF\xD0"), 2), std::pair(plain, both));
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
