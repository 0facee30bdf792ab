// The small kernels on either side of a time loop.
#pragma once

#include "device/warp.cuh"
#include "rnn/cuda/kernels/cells.cuh"

namespace keel::rnn::cuda {

// A later launch, for later steps, lengthens the sequences that reach them.
KEEL_DEVICE void write_tables(const TableArguments& arguments) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int* starts = arguments.own_starts;
  if (index < arguments.steps) arguments.starts[arguments.first_step + index] = starts[index];
  int taken = 0;
  for (int beyond = arguments.steps; taken < beyond;) {
    const int step = (taken + beyond) / 2;
    if (index < starts[step + 1] - starts[step]) {
      taken = step + 1;
    } else {
      beyond = step;
    }
  }
  if (taken > 0) arguments.lengths[index] = arguments.first_step + taken;
}

// The first warp gets the sum of every warp's value, in a fixed order.
template <class Value>
KEEL_DEVICE Value sum_warps(Value value) {
  __shared__ Value values[kWarps][kWarpSize];
  values[warp_index()][lane_index()] = value;
  __syncthreads();
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value += values[warp][lane_index()];
  return value;
}

template <class Element, bool kAligned>
KEEL_DEVICE void sum_columns(const ColumnArguments& arguments) {
  constexpr int kWidth = kSummedColumns / kWarpSize;
  constexpr int kInFlight = 8;
  using Loaded = Stored<Element, kWidth, kAligned>;
  const i64 part = blockIdx.x % arguments.parts;
  const int column = blockIdx.x / arguments.parts * kSummedColumns + lane_index() * kWidth;
  const int count = arguments.columns - column;
  const auto* matrix = static_cast<const Element*>(arguments.matrix) + column;

  typename Loaded::Wide sum{};
  const i64 end = arguments.rows * (part + 1) / arguments.parts;
  for (i64 first = arguments.rows * part / arguments.parts + warp_index(); first < end;
       first += kInFlight * kWarps) {
    Loaded loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 row = first + i * kWarps;
      loaded[i] = Loaded::load(matrix + row * arguments.columns, row < end ? count : 0);
    }
#pragma unroll
    for (const Loaded& each : loaded) sum += each.widened();
  }
  sum = sum_warps(sum);
  auto* sums = static_cast<Loaded::Real*>(arguments.sums) + part * arguments.columns + column;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (threadIdx.x < kWarpSize && i < count) sums[i] = sum[i];
  }
}

// A thread block takes a warp's width of columns.
template <class Cell, class Element>
KEEL_DEVICE void finish_biases(const BiasArguments& arguments) {
  using Loaded = Stored<Element, 1, true>;
  const int hidden = arguments.hidden;
  const i64 columns = Cell::kSlots * hidden;
  const int column = blockIdx.x * kWarpSize + lane_index();
  typename Loaded::Wide sum{};
#pragma unroll 4
  for (int part = warp_index(); part < arguments.parts && column < columns; part += kWarps) {
    sum[0] += static_cast<const Loaded::Real*>(arguments.sums)[part * columns + column];
  }
  const Loaded total = Loaded::of(sum_warps(sum));
  if (threadIdx.x >= kWarpSize || column >= columns) return;

#pragma unroll
  for (int gate = 0; gate < Cell::kGates; ++gate) {
    const auto put = [&](void* bias, int slot) {
      total.store(static_cast<Element*>(bias) + gate * hidden + column % hidden,
                  bias != nullptr && slot == column / hidden);
    };
    put(arguments.input_bias, gate);
    put(arguments.hidden_bias, Cell::slot_of_product(gate));
  }
}

}  // namespace keel::rnn::cuda
