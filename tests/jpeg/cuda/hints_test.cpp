// Flat and periodic pictures, in which the index kernel's guesses do not fall into step.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "jpeg/cuda/decode_on_host.h"

namespace keel::jpeg::cuda {
namespace {

constexpr unsigned kPieceBytes = 64;

int busy_level(int x, int y) { return (x * x * 7 + y * y * 13 + x * y * 5) % 251; }

std::map<std::string, std::string> repetitive_files() {
  std::map<std::string, std::string> files;
  const auto add = [&](const std::string& name, int width, int height, const auto& level) {
    for (const bool optimizes : {false, true}) {
      files[name + (optimizes ? ", optimised" : "")] = examples::encode(
          {.width = width, .height = height, .optimizes_tables = optimizes, .grey_level = level});
    }
  };
  add("blank", 1400, 1400, [](int, int) { return 255; });
  add("letterbox", 1400, 1500, [](int x, int y) { return y / 16 == 5 ? busy_level(x, y) : 0; });
  add("fine checkerboard", 400, 300, [](int x, int y) { return (x + y) % 2 * 255; });
  add("odd checkerboard", 800, 200, [](int x, int y) { return (x / 3 + y / 3) % 2 * 255; });
  add("checkerboard below a picture", 2000, 500,
      [](int x, int y) { return y < 48 ? busy_level(x, y) : (x / 3 + y / 3) % 2 * 255; });
  return files;
}

std::set<unsigned> mcu_starts(const ScanWork& scan, uint8_t* arena) {
  std::set<unsigned> starts;
  SymbolReader reader(scan.stream.in(arena), 0);
  for (unsigned block = 0; block < scan.blocks; ++block) {
    const unsigned slot = block % scan.blocks_per_mcu;
    if (slot == 0) starts.insert(reader.bit());
    const LookupPair& tables = scan.tables.in(arena)[pick(scan.table_pattern, slot)];
    unsigned coefficient = reader.read(tables.dc.entries).advance();
    while (coefficient < kCoefficients) coefficient += reader.read(tables.ac.entries).advance();
  }
  return starts;
}

Pixels decode_with(const std::string& file, const std::function<void(const Plan&)>& inspect) {
  Job job = job_of(file);
  job.window = {job.header.height - 8, 0, 8, job.header.width};  // These need all the states.
  Pixels image(int64_t{3} * 8 * job.header.width);
  job.image = image.data();
  decode_on_host(std::array{&job}, kPieceBytes, inspect);
  EXPECT_EQ(job.failure, std::nullopt);
  return image;
}

Pixels last_rows_on_cpu(const std::string& file) {
  const Pixels whole = decode_on_cpu(file, Mode::kRgb).value();
  const int64_t bytes = int64_t{8} * job_of(file).header.width;
  Pixels rows;
  for (int channel = 1; channel <= 3; ++channel) {
    std::copy_n(&whole[channel * whole.size() / 3 - bytes], bytes, std::back_inserter(rows));
  }
  return rows;
}

TEST(JpegHints, NoLongRepetitionIsLeftToGuesses) {
  for (const auto& [name, file] : repetitive_files()) {
    SCOPED_TRACE(name);
    const auto check_hints = [](const Plan& plan) {
      const ScanWork& scan = plan.scans.front();
      ASSERT_TRUE(scan.has_hints);
      const std::set<unsigned> starts = mcu_starts(scan, plan.arguments.arena);
      const unsigned* hints = scan.hints.in(plan.arguments.arena);
      for (unsigned piece = scan.piece_count - 32; piece < scan.piece_count; ++piece) {
        ASSERT_TRUE(starts.contains(hints[piece])) << piece;
        ASSERT_LE(8 * kPieceBytes * piece - hints[piece], 8 * 8 * kPieceBytes) << piece;
      }
    };
    EXPECT_EQ(decode_with(file, check_hints), last_rows_on_cpu(file));
  }
}

TEST(JpegHints, TheKernelPassesShortFlatRunsByItself) {
  using examples::Colors;
  for (const Colors colors : {Colors::kGray, Colors::kYCbCr, Colors::kRgb}) {
    for (const bool optimizes : {false, true}) {
      const std::string file = examples::encode(
          {.colors = colors,
           .width = 1200,
           .height = 200,
           .optimizes_tables = optimizes,
           .grey_level = [](int x, int y) { return x < 40 + y / 2 ? busy_level(x, y) : 200; }});
      const auto look_for_flat_runs = [](const Plan& plan) {
        ScanWork& scan = *plan.arguments.scans.items.in(plan.arguments.arena);
        scan.has_hints = false;
        scan.may_be_flat = true;
      };
      EXPECT_EQ(decode_with(file, look_for_flat_runs), last_rows_on_cpu(file));
    }
  }
}

TEST(JpegHints, WrongOnesChangeNoPixel) {
  const std::string file = examples::encode({.width = 200, .height = 150, .quality = 95});
  const auto mislead = [](const Plan& plan) {
    ScanWork& scan = *plan.arguments.scans.items.in(plan.arguments.arena);
    ASSERT_GT(scan.piece_count, kPiecesPerTask);
    scan.has_hints = true;
    for (unsigned piece = 1; piece < scan.piece_count; ++piece) {
      scan.hints.in(plan.arguments.arena)[piece] =
          piece % 3 == 0 ? 0 : 8 * kPieceBytes * piece - piece;
    }
  };
  EXPECT_EQ(decode_with(file, mislead), last_rows_on_cpu(file));
}

TEST(JpegHints, EachRestartIntervalHasItsOwn) {
  const std::string file = examples::encode(
      {.width = 400, .height = 300, .restart_interval = 170, .grey_level = [](int x, int y) {
         return (x + y) % 2 * 255;
       }});
  const auto check_hints = [](const Plan& plan) {
    const ScanWork& scan = plan.scans.front();
    const Interval* intervals = scan.intervals.in(plan.arguments.arena);
    for (unsigned i = 0; i < scan.interval_count; ++i) {
      const unsigned last = scan.hints.in(plan.arguments.arena)[intervals[i + 1].first_piece - 1];
      EXPECT_LT(intervals[i + 1].first_bit - last, 8 * 8 * kPieceBytes);
    }
  };
  EXPECT_EQ(decode_with(file, check_hints), last_rows_on_cpu(file));
}

TEST(JpegHints, APictureThatDoesNotRepeatGetsNone) {
  std::mt19937 random(1);
  const std::string file = examples::encode(
      {.width = 200, .height = 150, .grey_level = [&](int, int) { return random() % 256; }});
  decode_with(file, [](const Plan& plan) { EXPECT_FALSE(plan.scans.front().has_hints); });
}

}  // namespace
}  // namespace keel::jpeg::cuda
