// The ways to multiply a patch by a block of weights, one for each precision.
//
// A block is encoded from a Patch too: its rows stand for the two halves of the block's units, and
// its columns for terms.
#pragma once

#include "device/mma.cuh"
#include "rnn/sm80/kernels/site.cuh"

namespace keel::rnn::sm80 {

template <class Sum>
struct Sums {
  Sum halves[2][4];

  KEEL_DEVICE Patch patch() const {
    Patch result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      result.values[i / 4][i % 4] = static_cast<float>(halves[i / 2 % 2][i / 4 * 2 + i % 2]);
    }
    return result;
  }
};

// The unit whose weights go in a column of one half of a block, such that Sums come out as a Patch.
KEEL_DEVICE int unit_of_weights(int half, int column) {
  return column / 2 * 4 + 2 * half + column % 2;
}

template <class Half>
struct Halves {
  using Element = Half;
  using Sum = float;
  using Operand = Fragments<1>;
  static constexpr int kWorkingRegisters = 0;  // For converted copies of the operands.

  KEEL_DEVICE static Operand encode(const Stored<Half, true>& patch) {
    const auto& [upper, lower] = patch.words;
    return {{{upper[0], lower[0], upper[1], lower[1]}}};
  }

  KEEL_DEVICE static Operand encode_weights(const Stored<Half, true>& block) {
    return __builtin_bit_cast(Operand, block);
  }

  KEEL_DEVICE static void add_product(Sums<Sum>& sums, const Operand& patch, const Operand& block) {
    const uint4 weights = block.chunks[0];
    mma<Half>(sums.halves[0], patch.chunks[0], {weights.x, weights.y});
    mma<Half>(sums.halves[1], patch.chunks[0], {weights.z, weights.w});
  }
};

// Float32 operands take two instructions of 8 terms each.
template <bool kRounds>
struct Floats {
  using Element = float;
  using Operand = Fragments<2>;

  KEEL_DEVICE static u32 bits(float value) {
    return kRounds ? round_to_tf32(value) : __float_as_uint(value);
  }

  KEEL_DEVICE static Operand encode(const Patch& patch) {
    const auto& [upper, lower] = patch.values;
    return {{{bits(upper[0]), bits(lower[0]), bits(upper[1]), bits(lower[1])},
             {bits(upper[2]), bits(lower[2]), bits(upper[3]), bits(lower[3])}}};
  }

  KEEL_DEVICE static Operand encode_weights(const Patch& block) {
    const auto& [first, second] = block.values;
    return {{{bits(first[0]), bits(first[1]), bits(first[2]), bits(first[3])},
             {bits(second[0]), bits(second[1]), bits(second[2]), bits(second[3])}}};
  }

  template <class Sum, class Instruction>
  KEEL_DEVICE static void add_with(Instruction instruction, Sums<Sum>& sums, const Operand& patch,
                                   const Operand& block) {
    const auto& [first, second] = block.chunks;
    instruction(sums.halves[0], patch.chunks[0], {first.x, first.y});
    instruction(sums.halves[1], patch.chunks[0], {second.x, second.y});
    instruction(sums.halves[0], patch.chunks[1], {first.z, first.w});
    instruction(sums.halves[1], patch.chunks[1], {second.z, second.w});
  }
};

struct Tf32 : Floats<true> {
  using Sum = float;
  static constexpr int kWorkingRegisters = 0;

  KEEL_DEVICE static void add_product(Sums<Sum>& sums, const Operand& patch, const Operand& block) {
    add_with(mma_tf32, sums, patch, block);
  }
};

// Each operand is the sum of two TF32 numbers, and only the product of the two small ones is left
// out.
struct Tf32x3 : Floats<false> {
  using Sum = float;
  static constexpr int kWorkingRegisters = 48;

  KEEL_DEVICE static Patch leading(const Patch& patch) {
    return map([](float x) { return __uint_as_float(round_to_tf32(x)); }, patch);
  }

  KEEL_DEVICE static void add_product(Sums<Sum>& sums, const Operand& patch, const Operand& block) {
    const auto a = __builtin_bit_cast(Patch, patch);
    const auto b = __builtin_bit_cast(Patch, block);
    // The tensor cores truncate as they add, so the long sum is kept outside them.
    Sums<float> part{};
    const auto add = [&](const Patch& left, const Patch& right) {
      add_with(mma_tf32, part, __builtin_bit_cast(Operand, left),
               __builtin_bit_cast(Operand, right));
    };
    add(a - leading(a), leading(b));
    add(leading(a), b - leading(b));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      part.halves[i / 4][i % 4] = usable_correction(part.halves[i / 4][i % 4]);
    }
    add(leading(a), leading(b));
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.halves[i / 4][i % 4] += part.halves[i / 4][i % 4];
  }
};

// Exact products, for cards whose float64 tensor cores are as fast as their float32 units.
struct Doubles : Floats<false> {
  using Sum = double;
  static constexpr int kWorkingRegisters = 48;

  KEEL_DEVICE static void add_product(Sums<Sum>& sums, const Operand& patch, const Operand& block) {
    add_with(mma_float64, sums, patch, block);
  }
};

// Exact products for the other cards, on the float32 units. A thread takes four terms at a time
// from the lanes that the tensor cores would have taken them from.
struct Shuffled : Floats<false> {
  using Sum = float;
  static constexpr int kWorkingRegisters = 24;

  KEEL_DEVICE static Operand encode(const Patch& patch) { return encode_weights(patch); }

  KEEL_DEVICE static Patch of_lane(const Operand& operand, int lane) {
    return map([lane](float x) { return __shfl_sync(kAllLanes, x, lane); },
               __builtin_bit_cast(Patch, operand));
  }

  KEEL_DEVICE static void add_product(Sums<Sum>& sums, const Operand& patch, const Operand& block) {
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Patch rows = of_lane(patch, lane_index() / 4 * 4 + quarter);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const Patch halves = of_lane(block, (lane_index() % 4 * 2 + column) * 4 + quarter);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int term = i / 4;
          const int half = i / 2 % 2;
          const int row = i % 2;
          float& sum = sums.halves[half][2 * row + column];
          sum = fmaf(rows.values[row][term], halves.values[half][term], sum);
        }
      }
    }
  }
};

}  // namespace keel::rnn::sm80
