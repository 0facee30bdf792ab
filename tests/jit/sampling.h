// Which kernels the tests compile, and for which of the cards that nobody has at hand.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iterator>
#include <string_view>
#include <vector>

#include "jit/cards.h"
#include "jit/compile.h"

namespace keel::jit {

// Compiling every kernel takes many minutes, so only `make test-kernels` asks for it.
inline bool wants_every_kernel() { return std::getenv("TORCHKEEL_TEST_EVERY_KERNEL") != nullptr; }

// All of `cases`, or only the first.
template <class Cases>
auto sample(const Cases& cases) {
  std::vector chosen(std::begin(cases), std::end(cases));
  return wants_every_kernel() ? chosen : decltype(chosen){chosen.front()};
}

// Calls `check(variant, card)` for every variant, on the cards besides Hopper in turn. With at
// least four variants, each card comes up. For every kernel, it calls each variant on each card.
template <class Variants, class Check>
void deal_to_cards(const Variants& variants, Check check, size_t first_card = 0) {
  const auto& others = cards::kBesidesHopper;
  size_t turn = first_card;
  for (const auto& variant : variants) {
    for (size_t count = wants_every_kernel() ? others.size() : 1; count > 0; --count) {
      const runtime::DeviceInfo& card = others[turn++ % others.size()];
      SCOPED_TRACE(card.name);
      check(variant, card);
    }
  }
}

// The same for a sample of the variants. A test's name picks its card, so that tests differ in it.
template <class Variants, class Check>
void spread_over_cards(const Variants& variants, Check check) {
  const std::string_view test = testing::UnitTest::GetInstance()->current_test_info()->name();
  deal_to_cards(sample(variants), check, test.size());
}

// Unlike expect_no_spills, this allows spills.
inline void expect_compiles(const Source& source) {
  const Binary binary = compile(source);
  EXPECT_FALSE(binary.cubin.empty());
  EXPECT_THAT(binary.log, testing::Not(testing::HasSubstr("warning"))) << source.text;
}

}  // namespace keel::jit
