// Chooses the loop that takes a pass through time.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "rnn/cuda/cost.h"
#include "rnn/cuda/resident/plan.h"
#include "rnn/sm90/plan.h"

namespace keel::rnn::cuda {

enum class Loop : uint8_t { kNarrow, kResident, kSm90Rows, kSm90Steps, kSm80, kStepwise };

struct Plan {
  Loop loop = Loop::kStepwise;
  double microseconds = 0;
  resident::Plan resident{};
  sm90::Plan steps{};
};

// The loop that a value of TORCHKEEL_RNN_LOOP names. Throws for an unknown one.
std::optional<Loop> loop_named(std::string_view name);

// The `preferred` loop if it can run the problem, and otherwise the one that should be fastest. The
// batch is not empty.
Plan plan_pass(const Problem& problem, Pass pass, const runtime::DeviceInfo& device,
               std::optional<Loop> preferred = {});

}  // namespace keel::rnn::cuda
