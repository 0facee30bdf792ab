// How a pass over time is shared among thread blocks and warps.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>

#include "rnn/cuda/cost.h"
#include "rnn/problem.h"
#include "rnn/sm80/arguments.h"
#include "runtime/device_info.h"

namespace keel::rnn::sm80 {

using cuda::Pass;

// What a loop kernel is compiled for.
struct Variant {
  Pass pass = Pass::kForward;
  Cell cell = Cell::kLstm;
  DType dtype = DType::kFloat32;
  Precision precision = Precision::kIeee;
  bool projects = false;
  int tile_rows = 1;
  int tile_units = 1;
  bool aligned = true;

  auto operator<=>(const Variant&) const = default;
};

Variant variant_of(const Problem& problem, Pass pass);

struct Plan {
  Variant variant;
  Schedule schedule{};                  // Without its addresses.
  std::array<PackingJob, 2> packing{};  // The same.
  int phases = 1;
  int row_tiles = 0;
  unsigned blocks = 0;
  unsigned shared_bytes = 0;
};

std::optional<std::string> why_not(const Problem& problem);

// What the loop should take, in microseconds.
double estimate(const Problem& problem, Pass pass, const runtime::DeviceInfo& device);

// The batch is not empty. `aligned` says that every tensor starts at a multiple of four elements.
Plan plan_loop(const Problem& problem, Pass pass, bool aligned, const runtime::DeviceInfo& device);

// Whether one launch should do the whole forward pass. `aligned` is to 16 bytes here.
bool takes_single_step(const Problem& problem, bool aligned, const runtime::DeviceInfo& device);
unsigned single_step_blocks(const Problem& problem);

// Whether `ieee` sums in float64 on the tensor cores, and not on the float32 units.
bool has_fast_float64(const runtime::DeviceInfo& device);

// Whether our own kernel does the products outside the time loop, and not cuBLASLt.
bool multiplies_itself(const Problem& problem, const runtime::DeviceInfo& device);

// How many thread blocks of that kernel share the terms of each tile of results. Their partial
// sums fit the products' workspace.
int product_splits(int64_t tiles, int64_t terms, const runtime::DeviceInfo& device);

}  // namespace keel::rnn::sm80
