// What the time loops' estimates share. Times are in microseconds. The figures are an H100's, and
// scale with the number of multiprocessors: an estimate only has to rank the loops.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/dtype.h"
#include "rnn/problem.h"
#include "runtime/device_info.h"

namespace keel::rnn::cuda {

enum class Pass : uint8_t { kForward, kBackward };

inline constexpr double kCyclesPerMicrosecond = 1750;
inline constexpr double kLaunch = 4;  // The host's time for one.

// Whether the products keep more than the 11 bits that TF32 and float16 have.
inline bool is_exact(const Problem& problem) {
  return problem.dtype == DType::kFloat64 ||
         (problem.dtype == DType::kFloat32 && problem.precision != Precision::kTf32);
}

// The elements of the weights that each step multiplies by.
inline double recurrent_weights(const Problem& problem) {
  return static_cast<double>(problem.gates() + (problem.projects ? 1 : 0)) * problem.hidden *
         problem.outputs;
}

// What a whole device does in a microsecond.
struct Rates {
  Rates(const Problem& problem, const runtime::DeviceInfo& device)
      : products(device.multiprocessors * (is_exact(problem)                  ? 0.16e6
                                           : problem.dtype == DType::kFloat32 ? 1.3e6
                                                                              : 2.6e6)),
        memory_bytes(device.multiprocessors * 21e3),
        cached_bytes(0.7 * device.l2_bytes) {}

  // The time to read weights that every step reads.
  double reading(double bytes) const {
    return bytes / memory_bytes / (bytes <= cached_bytes ? 2 : 1);
  }

  double products;  // Multiply-adds, in a large product.
  double memory_bytes;
  double cached_bytes;  // Not a rate: how much stays in L2 from step to step.
};

// The time for all that the cell reads from device memory and writes to it.
inline double moving_time(const Problem& problem, Pass pass, const runtime::DeviceInfo& device) {
  const int elements = 2 * problem.slots() + (pass == Pass::kForward ? 2 : 4);
  return static_cast<double>(problem.rows()) * problem.hidden * elements * size_of(problem.dtype) /
         Rates(problem, device).memory_bytes;
}

// The turns of a thread block that takes `tiles` tiles of sequences one after another. Packed
// sequences leave out steps, but some block still has to take the longest.
inline double turns_in(double tiles, const Problem& problem) {
  const double kept = static_cast<double>(problem.rows()) / (problem.steps * problem.batch);
  return std::max(tiles * kept, 1.0) * (problem.steps + 1);
}

}  // namespace keel::rnn::cuda
