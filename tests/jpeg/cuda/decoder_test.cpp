// The GPU decoder without a GPU: its kernels run on the host, beside libjpeg-turbo.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "jpeg/cuda/decode_on_host.h"
#include "jpeg/cuda/painting.h"
#include "jpeg/cuda/source.h"
#include "jpeg/header/examples.h"
#include "jpeg/huffman/lookup.h"
#include "jpeg/orientation.h"

namespace keel::jpeg::cuda {
namespace {

using namespace std::string_literals;
using examples::Colors;
using examples::Scans;
using testing::Each;
using testing::HasSubstr;
using testing::Optional;

// As one batch. A file that the decoder passes on has no pixels.
std::vector<std::optional<Pixels>> decode_by_kernels(const std::vector<std::string>& files,
                                                     Mode mode, unsigned piece_bytes) {
  std::vector<Job> jobs(files.size());
  std::vector<std::optional<Pixels>> images(files.size());
  std::vector<Job*> taken;
  for (size_t i = 0; i < files.size(); ++i) {
    jobs[i] = job_of(files[i], mode);
    if (why_not_cuda(jobs[i])) continue;
    jobs[i].image = images[i].emplace(jobs[i].shape.bytes()).data();
    taken.push_back(&jobs[i]);
  }
  decode_on_host(taken, piece_bytes);
  for (size_t i = 0; i < files.size(); ++i) {
    if (jobs[i].failure) images[i].reset();
  }
  return images;
}

TEST(JpegKernelsOnHost, AMixedBatchHasLibjpegsPixels) {
  std::vector<std::string> files;
  for (const Colors colors :
       {Colors::kGray, Colors::kYCbCr, Colors::kRgb, Colors::kCmyk, Colors::kYcck}) {
    for (const Scans scans : {Scans::kOne, Scans::kOneForEachComponent, Scans::kProgressive}) {
      const int count = static_cast<int>(files.size());
      const std::string file =
          examples::encode({.colors = colors,
                            .scans = scans,
                            .width = 1 + 7 * count,
                            .height = 50 - 3 * count,
                            .restart_interval = std::array{0, 1, 7, 0}[count % 4],
                            .optimizes_tables = count % 5 < 2});
      files.push_back(examples::with_segment(file, 0xe1, examples::exif(1 + count % 8)));
    }
  }
  for (const Mode mode : {Mode::kRgb, Mode::kGray, Mode::kUnchanged}) {
    const auto images = decode_by_kernels(files, mode, 64);
    for (size_t i = 0; i < files.size(); ++i) {
      ASSERT_TRUE(images[i]) << i;
      EXPECT_EQ(images[i], decode_on_cpu(files[i], mode)) << i;
    }
  }
}

TEST(JpegKernelsOnHost, StatesAndSumsCrossFromTileToTile) {
  for (const auto& [colors, restart_interval] :
       {std::pair(Colors::kYCbCr, 0), {Colors::kYCbCr, 50}, {Colors::kYcck, 0}}) {
    const std::string file = examples::encode({.colors = colors,
                                               .width = 200,
                                               .height = 150,
                                               .restart_interval = restart_interval,
                                               .quality = 95});
    ASSERT_GT(file.size(), 2 * kPiecesPerTask * 32);
    EXPECT_EQ(decode_by_kernels({file}, Mode::kRgb, 32).front(), decode_on_cpu(file, Mode::kRgb));
  }
}

TEST(JpegKernelsOnHost, DamagedDataIsPassedOnJustWhereTheCpuRefusesIt) {
  std::mt19937 random(1);
  std::vector<std::string> files;
  for (int i = 0; i < 160; ++i) {
    std::string& file = files.emplace_back(
        examples::encode({.restart_interval = i % 3, .optimizes_tables = i % 5 == 0}));
    const size_t data = job_of(file).header.scans.front().data_offset;
    const size_t place = data + random() % (file.size() - data - 2);
    if (i % 8 == 0) {
      file.erase(place, file.size() - place - 2);
    } else if (i % 8 == 1) {
      file.insert(place, "\xFF\0\xFF\0\xFF\0\xFF\0"s);
    } else if (i % 8 == 2) {
      file.insert(data + i % 7, 512, 0);
    } else {
      file[place] ^= static_cast<char>(1 << random() % 8);
    }
  }
  const auto images = decode_by_kernels(files, Mode::kRgb, 32);
  for (size_t i = 0; i < files.size(); ++i) {
    EXPECT_EQ(images[i], decode_on_cpu(files[i], Mode::kRgb)) << i;
  }
  const auto passed_on = std::ranges::count(images, std::optional<Pixels>{});
  EXPECT_GT(passed_on, 40);
  EXPECT_LT(passed_on, 140);
}

TEST(JpegKernelsOnHost, ADamagedProgressiveFileHasLibjpegsPixelsOrIsPassedOn) {
  std::mt19937 random(3);
  std::vector<std::string> files;
  for (int i = 0; i < 300; ++i) {
    std::string& file = files.emplace_back(examples::encode({.colors = Colors::kGray,
                                                             .scans = Scans::kProgressive,
                                                             .restart_interval = i % 3 * 4,
                                                             .quality = 60 + i % 40}));
    const size_t data = job_of(file).header.progression.front().data_offset;
    const size_t place = data + random() % (file.size() - data - 2);
    if (i % 8 == 0) {
      file.replace(place, std::string::npos, i % 16 * 9, 0);
    } else {
      file[place] ^= static_cast<char>(1 << random() % 8);
    }
  }
  const auto images = decode_by_kernels(files, Mode::kGray, 32);
  for (size_t i = 0; i < files.size(); ++i) {
    if (images[i]) {
      EXPECT_EQ(images[i], decode_on_cpu(files[i], Mode::kGray)) << i;
    }
  }
  const auto passed_on = std::ranges::count(images, std::optional<Pixels>{});
  EXPECT_GT(passed_on, 60);
  EXPECT_LT(passed_on, 260);
}

TEST(JpegKernelsOnHost, AWindowHasThePixelsOfTheWholeImage) {
  constexpr int kWidth = 75;
  constexpr int kHeight = 53;
  std::mt19937 random(4);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int trial = 0; trial < 60; ++trial) {
    const int orientation = 1 + trial % 8;
    const std::string file = examples::with_segment(
        examples::encode({.colors = trial % 5 == 0 ? Colors::kYcck : Colors::kYCbCr,
                          .scans = static_cast<Scans>(trial % 3),
                          .width = kWidth,
                          .height = kHeight}),
        0xe1, examples::exif(orientation));
    // Corners at the edges of blocks show a missing neighbour.
    Box needed{.top = trial % 2 == 0 ? below(kHeight) : 16 * below(4), .left = below(kWidth)};
    needed.height = std::min(trial % 2 == 0 ? 1 + below(kHeight) : 16, kHeight - needed.top);
    needed.width = 1 + below(kWidth - needed.left);
    Job job = job_of(file);
    job.window = in_whole_runs(job.header, needed);
    const Box box = box_of(*job.window, orientation, kWidth, kHeight);
    const Box all = box_of({0, 0, kHeight, kWidth}, orientation, kWidth, kHeight);

    const Pixels whole = decode_on_cpu(file, Mode::kRgb).value();
    Pixels expected;
    for (int64_t row = 0; row < 3 * box.height; ++row) {
      const int64_t y = row / box.height * all.height + box.top + row % box.height;
      std::copy_n(&whole[y * all.width + box.left], box.width, std::back_inserter(expected));
    }
    Pixels image(expected.size());
    job.image = image.data();
    decode_on_host(std::array{&job}, 64);
    EXPECT_EQ(image, expected) << trial;
  }
}

TEST(JpegKernelsOnHost, AnythingMayFollowTheDataButZerosDoNotStandForIt) {
  for (const Scans scans : {Scans::kOne, Scans::kOneForEachComponent}) {
    const std::string sound = examples::encode({.scans = scans, .restart_interval = 3});
    const std::string bare = sound.substr(0, sound.size() - 2);
    const std::vector whole{bare,
                            bare + "\xFF",
                            bare + "\0\0"s,
                            bare + "junk",
                            bare + std::string(999, 0) + "\xFF\xD9",
                            bare + sound,
                            bare + "\xFF\xD5\xFF\x42"};
    EXPECT_THAT(decode_by_kernels(whole, Mode::kRgb, 32), Each(decode_on_cpu(sound, Mode::kRgb)));
    const std::string cut = bare.substr(0, bare.size() - 3);
    const std::vector lost{cut, cut + std::string(999, 0)};
    EXPECT_THAT(decode_by_kernels(lost, Mode::kRgb, 32), Each(std::nullopt));
  }
}

// Random counts that leave the code of all ones free, with as many long codes as will fit.
HuffmanTable random_table(std::mt19937& random) {
  HuffmanTable table;
  int space = (1 << kLongestCode) - 1;
  int symbols = 256;
  for (int length = 1 + static_cast<int>(random() % 11); length <= kLongestCode; ++length) {
    const int most = std::min({space >> (kLongestCode - length), symbols, 255});
    const int count = random() % 3 == 0 ? most : static_cast<int>(random() % (most / 2 + 1));
    table.counts[length - 1] = count;
    space -= count << (kLongestCode - length);
    symbols -= count;
  }
  std::iota(table.symbols.begin(), table.symbols.end(), 0);
  return table;
}

TEST(JpegKernelsOnHost, RandomTablesGiveTheirCodesAndNoOthers) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const HuffmanTable table = random_table(random);
    LookupPair lookups{};
    build_lookups({.index = 0, .dc = {}, .ac = table}, lookups);
    u32 code = 0;
    u32 symbol = 0;
    for (u32 length = 1; length <= kLongestCode; ++length) {
      for (int i = 0; i < table.counts[length - 1]; ++i, ++symbol, code += 1U << (32 - length)) {
        const std::array<u32, 5> words{
            __builtin_bswap32(code | static_cast<u32>(random()) >> length)};
        const Symbol found = SymbolReader(words.data(), 0).read(lookups.ac.entries);
        ASSERT_EQ(found.value_bits(), symbol % 16);
        ASSERT_EQ(found.length(), length + symbol % 16);
      }
    }
    for (const u32 unused : {code, code | static_cast<u32>(random()), ~0U}) {
      const std::array<u32, 5> words{__builtin_bswap32(unused)};
      ASSERT_EQ(SymbolReader(words.data(), 0).read(lookups.ac.entries).entry, kNoSymbol);
    }
  }
}

TEST(JpegPlanning, RefusalsGiveTheCause) {
  const auto why_not = [](const std::string& file) { return why_not_cuda(job_of(file)); };
  EXPECT_EQ(why_not(examples::encode()), std::nullopt);
  EXPECT_THAT(why_not(examples::encode({.colors = Colors::kGray, .scans = Scans::kLossless})),
              Optional(HasSubstr("lossless")));
  std::string disorderly = examples::encode({.scans = Scans::kProgressive});
  disorderly[job_of(disorderly).header.progression.front().data_offset - 1] = 0;  // All DC bits.
  EXPECT_THAT(why_not(disorderly), Optional(HasSubstr("progressive")));
  const std::string many_restarts = examples::encode({.width = 999, .restart_interval = 1});
  const size_t data = job_of(many_restarts).header.scans.front().data_offset;
  EXPECT_THAT(why_not(many_restarts.substr(0, data + 99)), Optional(HasSubstr("too short")));
}

TEST(JpegPlanning, ASmallWindowTakesLessMemoryThanOneChannelOfItsImage) {
  for (const Scans scans : {Scans::kOne, Scans::kProgressive}) {
    const std::string file =
        examples::encode({.scans = scans, .width = 800, .height = 600, .quality = 30});
    Job job = job_of(file);
    EXPECT_GT(plan_batch(std::array{&job}, 64).arena_bytes, 800 * 600);
    job.window = {300, 400, 100, 96};
    EXPECT_LT(plan_batch(std::array{&job}, 64).arena_bytes, 800 * 600);
  }
}

TEST(JpegPlanning, PiecesGrowWithTheBatch) {
  const std::string file = examples::encode({.width = 300, .height = 200});
  Job job = job_of(file);
  EXPECT_LT(choose_piece_bytes(std::array{&job}, 132),
            choose_piece_bytes(std::vector(10000, &job), 132));
}

TEST(JpegGpuKernels, CompileWithoutSpills) { jit::expect_no_spills(decoder_source(cards::kH100)); }

TEST(JpegGpuKernels, CompileForTheOtherCards) {
  for (const auto& card : jit::sample(cards::kBesidesHopper)) {
    jit::expect_compiles(decoder_source(card));
  }
}

}  // namespace
}  // namespace keel::jpeg::cuda
