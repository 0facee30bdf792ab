// Compile tests for the cards that nobody has at hand.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdlib>
#include <iterator>

#include "jit/cards.h"
#include "jit/compile.h"

namespace keel::jit {

// Calls `check(variant, card)` with the variants dealt out to the cards besides Hopper in turn,
// and round again if there are fewer variants than cards. All pairs take minutes, so they wait for
// TORCHKEEL_TEST_EVERY_CARD=1.
template <class Variants, class Check>
void spread_over_cards(const Variants& variants, Check check) {
  const bool wants_all = std::getenv("TORCHKEEL_TEST_EVERY_CARD") != nullptr;
  const size_t count = std::size(variants);
  const size_t card_count = cards::kBesidesHopper.size();
  size_t index = 0;
  for (const auto& variant : variants) {
    for (size_t card = 0; card < card_count; ++card) {
      if (!wants_all && index % card_count != card % count) continue;
      SCOPED_TRACE(cards::kBesidesHopper.at(card).name);
      check(variant, cards::kBesidesHopper.at(card));
    }
    ++index;
  }
}

// Unlike expect_full_speed, this allows spills.
inline void expect_compiles(const Source& source) {
  EXPECT_THAT(compile(source).log, testing::Not(testing::HasSubstr("warning"))) << source.text;
}

}  // namespace keel::jit
