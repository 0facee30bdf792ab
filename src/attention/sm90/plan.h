// Which kernel serves a problem, and on what grid. Pure functions of the problem and the device.
#pragma once

#include <optional>
#include <string>

#include "attention/problem.h"
#include "attention/sm90/arguments.h"
#include "runtime/device_info.h"

namespace keel::attention::sm90 {

enum class Pass { kForward, kBackward, kClassify, kDecode };

// All that a kernel is compiled for besides its program.
struct Variant {
  Pass pass = Pass::kForward;
  DType dtype = DType::kBFloat16;
  int head_dim = 0;  // 64, 128 or 256, or float32::width_for. Smaller heads are padded with zeros.
  Blocks blocks = Blocks::kNone;
  bool keeps_score = false;
  bool drops = false;
  bool finds_max_scores = false;
  bool takes_turns = false;

  auto operator<=>(const Variant&) const = default;
};

struct Plan {
  Variant variant;
  Schedule schedule{};  // Without its counter.
  int grid = 0;

  bool needs_counter() const { return grid < schedule.slices * schedule.tiles; }
};

// The shape has at least one batch and one head.
Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device);
Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device);

std::optional<std::string> why_not(const MaskProblem& problem, const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm90
