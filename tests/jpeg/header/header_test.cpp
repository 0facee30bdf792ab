#include "jpeg/header.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>

#include "base/calls.h"
#include "jpeg/header/agreement.h"
#include "jpeg/header/examples.h"

namespace keel::jpeg::examples {
namespace {

using namespace std::string_literals;
using testing::Each;
using testing::HasSubstr;

constexpr int kFrame = 0xC0;
constexpr int kHuffman = 0xC4;
constexpr int kScan = 0xDA;
constexpr int kQuantization = 0xDB;
constexpr int kJfif = 0xE0;
constexpr int kExif = 0xE1;
constexpr int kAdobe = 0xEE;

// Whatever else a test asks of a file, libjpeg-turbo has to agree.
Header parsed(const std::string& file, const Limits& limits = {}) {
  EXPECT_EQ(disagreement_with_libjpeg(bytes_of(file)), std::nullopt);
  return parse_header(bytes_of(file), limits);
}

std::string refusal(const std::string& file, const Limits& limits = {}) {
  return error_of<BadFile>([&] { parsed(file, limits); });
}

// `offset` counts from the body of the first segment with this marker.
std::string patched(std::string file, int marker, int offset, const std::string& bytes) {
  return file.replace(body_of(file, marker) + offset, bytes.size(), bytes);
}

std::string with_ids(std::string file, const std::string& ids) {
  for (int i = 0; i < 3; ++i) {
    file = patched(file, kFrame, 6 + 3 * i, ids.substr(i, 1));
    file = patched(file, kScan, 1 + 2 * i, ids.substr(i, 1));
  }
  return file;
}

TEST(JpegHeader, OrdinaryFileIsRegular) {
  const std::string file = encode({.width = 31, .height = 18, .restart_interval = 3});
  const Header header = parsed(file);
  EXPECT_EQ(header.irregularity, "");
  EXPECT_EQ(header.width, 31);
  EXPECT_EQ(header.height, 18);
  EXPECT_EQ(header.process, Process::kBaseline);
  EXPECT_TRUE(header.has_huffman_tables);
  ASSERT_EQ(header.scans.size(), 1U);
  EXPECT_EQ(header.scans[0].restart_interval, 3);
  EXPECT_EQ(header.scans[0].data_offset, body_of(file, kScan) + 10);
}

TEST(JpegHeader, DataOfAnOnlyScanIsNotRead) {
  const std::string file = encode();
  EXPECT_EQ(parsed(file.substr(0, parsed(file).scans[0].data_offset)).irregularity, "");
}

TEST(JpegHeader, MissingHuffmanTablesAreTheStandards) {
  const Header header = parsed(without_segments(encode(), kHuffman));
  const Header whole = parsed(encode());
  EXPECT_FALSE(header.has_huffman_tables);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(header.scans.at(0).components.at(i).dc, whole.scans[0].components[i].dc);
    EXPECT_EQ(header.scans.at(0).components.at(i).ac, whole.scans[0].components[i].ac);
  }
}

TEST(JpegHeader, EachComponentKeepsTheQuantizationOfItsOwnScan) {
  std::string file = encode({.scans = Scans::kOneForEachComponent, .quality = 100});
  file.insert(file.rfind("\xFF\xDA"), segment(kQuantization, "\x01" + std::string(64, 7)));
  const Header header = parsed(file);
  EXPECT_EQ(header.scans.size(), 3U);
  EXPECT_THAT(header.components[1].quantization, Each(1));
  EXPECT_THAT(header.components[2].quantization, Each(7));
}

TEST(JpegHeader, QuantizationMayHaveSixteenBits) {
  EXPECT_EQ(parsed(encode({.quality = 1})).components[0].quantization[0], 800);
}

TEST(JpegHeader, ComponentsMayShareAnIdentifier) {
  const Header header = parsed(with_ids(encode(), "\1\1\1"));
  for (int i = 0; i < 3; ++i) EXPECT_EQ(header.scans.at(0).components.at(i).index, i);
}

TEST(JpegHeader, StrayBytesAndFillBetweenMarkersArePassedOver) {
  std::string file = encode();
  file.insert(body_of(file, kFrame) - 4, "junk\xFF\0\xFF\xD3\xFF\xFF"s);
  EXPECT_EQ(parsed(file).irregularity, "");
}

TEST(JpegHeader, ColorSpaceComesFromJfifThenAdobeThenIdentifiers) {
  const std::string adobe_rgb = "Adobe\0\x64\0\0\0\0\0"s;
  const std::string bare = without_segments(encode(), kJfif);
  EXPECT_EQ(parsed(with_segment(encode(), kAdobe, adobe_rgb)).color_space, ColorSpace::kYCbCr);
  EXPECT_EQ(parsed(with_segment(bare, kAdobe, adobe_rgb)).color_space, ColorSpace::kRgb);
  EXPECT_EQ(parsed(with_ids(encode(), "RGB")).color_space, ColorSpace::kYCbCr);
  EXPECT_EQ(parsed(with_ids(bare, "RGB")).color_space, ColorSpace::kRgb);
  EXPECT_EQ(parsed(bare).color_space, ColorSpace::kYCbCr);
  const std::string ycck = encode({.colors = Colors::kYcck});
  EXPECT_EQ(parsed(ycck).color_space, ColorSpace::kYcck);
  EXPECT_EQ(parsed(without_segments(ycck, kAdobe)).color_space, ColorSpace::kCmyk);
}

TEST(JpegHeader, IrregularFileSaysWhyAndHasNoScans) {
  const std::string apart = encode({.scans = Scans::kOneForEachComponent});
  const std::string first_scan_twice =
      apart.substr(0, apart.find("\xFF\xDA", body_of(apart, kScan))) +
      apart.substr(body_of(apart, kScan) - 4);
  const std::pair<std::string, const char*> cases[] = {
      {encode({.scans = Scans::kProgressive}), "progressive"},
      {encode({.scans = Scans::kLossless}), "lossless"},
      {patched(encode(), kFrame, -3, "\xC9"), "arithmetic"},
      {patched(encode(), kFrame, 10, "\x31"), "do not divide"},
      {first_scan_twice, "two scans"},
      {apart.substr(0, apart.rfind("\xFF\xDA")) + "\xFF\xD9", "lost scans"},
      {patched(apart, kScan, 8, "\xFF\x02"), "damaged"},
  };
  for (const auto& [file, reason] : cases) {
    const Header header = parsed(file);
    EXPECT_THAT(header.irregularity, HasSubstr(reason));
    EXPECT_TRUE(header.scans.empty()) << reason;
  }
}

TEST(JpegHeader, RefusalNamesTheCause) {
  const std::string file = encode();
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty"},
      {"\x89PNG\r\n", "a PNG file"},
      {"GIF89a", "a GIF file"},
      {"RIFF....WEBPVP8 ", "a WebP file"},
      {"....ftypavif", "an AVIF file"},
      {"\n <!DOCTYPE html>", "HTML"},
      {"\0\1"s, "starts with 00 01, not FF D8"},
      {"\xFF\xD8\xFF\xD9", "no image data"},
      {"\xFF\xD8" + file, "another image starts at byte 2"},
      {patched(file, kFrame, -3, "\xC5"), "hierarchical"},
      {patched(file, kFrame, -3, "\xCB"), "lossless with arithmetic coding"},
      {patched(file, kFrame, -3, "\xF7"), "JPEG-LS"},
      {patched(file, kFrame, -3, "\x42"), "unknown marker FF 42"},
      {patched(file, kFrame, 0, "\x0C"), "12-bit"},
      {patched(file, kFrame, 1, "\0\0"s), "height is given after the scan"},
      {patched(file, kFrame, 3, "\0\0"s), "width is 0"},
      {patched(file, kFrame, 3, "\xFF\xFF"), "at most 65500"},
      {patched(file, kFrame, 5, "\2"), "frame header is too long"},
      {patched(file, kFrame, 5, "\4"), "frame header is too short"},
      {patched(file, kFrame, 7, "\x50"), "sampling factors 5 x 0"},
      {patched(file, kFrame, 7, "\x44"), "18 blocks in an MCU"},
      {without_segments(file, kFrame), "scan before its frame header"},
      {without_segments(file, kQuantization), "uses quantisation table 0"},
      {patched(file, kQuantization, 0, "\4"), "defines quantisation table 4"},
      {patched(file, kHuffman, 0, "\4"), "defines Huffman table 4"},
      {patched(file, kHuffman, 1, "\1\0"s), "more codes than fit"},
      {patched(file, kHuffman, 17, "\x10"), "symbol above 15"},
      {patched(file, kScan, 1, "\x09"), "component 9"},
      {patched(file, kScan, 2, "\x02"), "uses AC Huffman table 2"},
  };
  for (const auto& [bad, cause] : cases) EXPECT_THAT(refusal(bad), HasSubstr(cause));
}

TEST(JpegHeader, FileOfSeveralScansIsCutOffAtEveryLengthUpToItsLastScansData) {
  const std::string file = encode({.scans = Scans::kProgressive});
  const size_t first_data = body_of(file, kScan) + 10;
  const size_t last_data = file.rfind("\xFF\xDA") + 10;
  for (size_t length = 2; length < last_data; ++length) {
    const std::string cut = file.substr(0, length);
    ASSERT_THAT(length < first_data ? refusal(cut) : parsed(cut).loss, HasSubstr("cut off"))
        << length;
  }
  EXPECT_EQ(parsed(file.substr(0, last_data)).loss, "");
}

TEST(JpegHeader, LimitsAreInclusiveAndNamed) {
  const std::string file = encode({.scans = Scans::kProgressive, .width = 20, .height = 10});
  EXPECT_EQ(parsed(file, {.pixels = 200, .scans = 10}).scan_count, 10);
  EXPECT_THAT(refusal(file, {.pixels = 199}), HasSubstr("limit of 199 (max_pixels)"));
  EXPECT_THAT(refusal(file, {.scans = 9}), HasSubstr("limit of 9 (max_scans)"));
  EXPECT_THAT(refusal(patched(encode(), kFrame, 1, "\xF0\0\xF0\0"s)), HasSubstr("max_pixels"));
}

TEST(JpegHeader, OrientationIsReadInBothByteOrders) {
  for (int orientation = 1; orientation <= 8; ++orientation) {
    for (const bool big_endian : {false, true}) {
      EXPECT_EQ(parsed(with_segment(encode(), kExif, exif(orientation, big_endian))).orientation,
                orientation);
    }
  }
}

TEST(JpegHeader, OrientationIsFoundAfterOtherMetadata) {
  const std::string file = with_segment(encode(), kExif, exif(6));
  EXPECT_EQ(parsed(with_segment(file, kExif, "XMP comes in the same marker")).orientation, 6);
}

TEST(JpegHeader, BrokenExifReadsAsUpright) {
  const std::string file = encode();
  const std::string sound = exif(6);
  for (size_t length = 0; length < sound.size() - 2; ++length) {
    EXPECT_EQ(parsed(with_segment(file, kExif, sound.substr(0, length))).orientation, 1) << length;
  }
  const std::string far_directory = std::string(sound).replace(10, 4, "\xFF\xFF\xFF\xFF");
  for (const std::string& body : {exif(0), exif(9), far_directory}) {
    EXPECT_EQ(parsed(with_segment(file, kExif, body)).orientation, 1);
  }
}

TEST(JpegHeader, AgreesWithLibjpegOnDamagedFiles) {
  std::mt19937 random(4);
  for (const std::string& sound : assortment()) {
    ASSERT_EQ(refusal(sound), "no error");
    for (int trial = 0; trial < 1000; ++trial) {
      std::string file = sound;
      for (int edit = 0; edit <= trial % 3; ++edit) {
        // Small values are the ones that headers are made of.
        file[random() % file.size()] = static_cast<char>(random() % (trial % 2 == 0 ? 5 : 256));
      }
      ASSERT_EQ(disagreement_with_libjpeg(bytes_of(file)), std::nullopt)
          << testing::PrintToString(file);
    }
  }
}

}  // namespace
}  // namespace keel::jpeg::examples
