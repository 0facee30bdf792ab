#include "runtime/device_info.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>

#include "jit/cards.h"

namespace keel::runtime {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SharedMemory, IsDividedAmongBlocksAfterTheDriversShare) {
  EXPECT_EQ(cards::kA100.shared_bytes_for_each(1), 163 * 1024);
  EXPECT_EQ(cards::kRtx4090.shared_bytes_for_each(2), 49 * 1024);
  EXPECT_EQ(cards::kRtx4090.blocks_with(49 * 1024), 2);
  EXPECT_EQ(cards::kRtx4090.blocks_with(49 * 1024 + 1), 1);
}

TEST(ForcedBackend, LeavesAHopperCardOnlyWhatAnOlderOneHas) {
  const DeviceInfo ampere = restricted_to("sm80", cards::kH100);
  EXPECT_FALSE(ampere.is_hopper());
  EXPECT_EQ(ampere.level(), 80);
  EXPECT_EQ(ampere.shared_bytes_per_block, cards::kA100.shared_bytes_per_block);
  EXPECT_EQ(ampere.architecture(), "sm_90");

  const DeviceInfo ada = restricted_to("sm89", cards::kH100);
  EXPECT_FALSE(ada.is_hopper());
  EXPECT_EQ(ada.level(), 89);
  EXPECT_EQ(ada.shared_bytes_per_block, cards::kRtx4090.shared_bytes_per_block);

  for (const char* backend : {"", "auto", "sm90"}) {
    EXPECT_EQ(restricted_to(backend, cards::kH100).architecture(), "sm_90a");
  }
}

TEST(ForcedBackend, NeverGivesACardMoreThanItHas) {
  EXPECT_EQ(restricted_to("sm80", cards::kRtx5090).shared_bytes_per_block, 99 * 1024);
  const auto refuses = [](const char* words) {
    return ThrowsMessage<std::invalid_argument>(HasSubstr(words));
  };
  EXPECT_THAT([] { restricted_to("sm90", cards::kB200); }, refuses("cannot run on the B200"));
  EXPECT_THAT([] { restricted_to("sm89", cards::kA100); }, refuses("capability 8.0"));
  EXPECT_THAT([] { restricted_to("hopper", cards::kH100); }, refuses("sm90, got 'hopper'"));
}

}  // namespace
}  // namespace keel::runtime
