// Which kernels the tests compile, and for which of the cards that nobody has at hand.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iterator>
#include <ranges>
#include <utility>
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

// Calls `check(variant, card)` for a sample of the variants on the cards besides Hopper.
template <class Variants, class Check>
void spread_over_cards(const Variants& variants, Check check) {
  std::vector<std::pair<std::ranges::range_value_t<Variants>, runtime::DeviceInfo>> pairs;
  for (const auto& variant : variants) {
    for (const runtime::DeviceInfo& card : cards::kBesidesHopper) pairs.emplace_back(variant, card);
  }
  for (const auto& [variant, card] : sample(pairs)) {
    SCOPED_TRACE(card.name);
    check(variant, card);
  }
}

// Unlike expect_no_spills, this allows spills.
inline void expect_compiles(const Source& source) {
  const Binary binary = compile(source);
  EXPECT_FALSE(binary.cubin.empty());
  EXPECT_THAT(binary.log, testing::Not(testing::HasSubstr("warning"))) << source.text;
}

}  // namespace keel::jit
