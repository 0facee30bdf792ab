// The resident loop: one launch for all the steps, with the recurrent weights in registers.
//
// A group of thread blocks takes a tile of sequences through time, and then the next tile. In a
// turn, a block's warps multiply its weights by operands in shared memory, and then each thread
// takes one strip through the cell. A block barrier follows each of the two.
//
// Going forward, a block needs the whole hidden state, so each sends its slice to all the others.
// Going backward, a block multiplies only its own gates' gradients, which gives a partial sum for
// every unit, and sends those to the units' owners. Either way it receives one number for each unit
// and sequence. Blocks wait for each other, so a launch with several slices is cooperative.
#pragma once

#include "rnn/cuda/kernels/backward.cuh"
#include "rnn/cuda/kernels/forward.cuh"
#include "rnn/cuda/resident/kernels/mail.cuh"
#include "rnn/cuda/resident/kernels/weights.cuh"

namespace keel::rnn::cuda::resident {

template <class Cell, class Element, Tiling kTiling, bool kAligned>
class Loop {
 public:
  KEEL_DEVICE static void run(const Arguments<ForwardTensors>& arguments) {
    using Pass = Forward<Cell, Place>;
    Loop loop(arguments, arguments.weights, arguments.mail);
    loop.for_each_tile([&](const Place& strip, int turns) {
      Pass pass(arguments, strip);
      auto inputs = Pass::gather(arguments, strip, 0);
      pass.start([&](const Wide(&state)[1]) { loop.send_state(state[0]); });
#pragma unroll 1
      for (int turn = 0; turn < turns; ++turn) {
        loop.receive_state();
        loop.multiply();
        if (!is_worker()) continue;
        Wide products[Cell::kGates];
#pragma unroll
        for (int gate = 0; gate < Cell::kGates; ++gate) products[gate] = loop.own_sum(gate);
        pass.advance(turn, inputs, products, [&](const Wide(&state)[1]) {
          if (turn + 1 < turns) loop.send_state(state[0]);
        });
        Pass::prefetch(arguments, strip, turn + kTurnsAhead);
        inputs = Pass::gather(arguments, strip, turn + 1);
      }
    });
  }

  KEEL_DEVICE static void run(const Arguments<BackwardTensors>& arguments) {
    using Pass = Backward<Cell, Place>;
    Loop loop(arguments, arguments.weights, arguments.mail);
    Wide bias_sums[Cell::kSlots]{};
    loop.for_each_tile([&](const Place& strip, int turns) {
      Pass pass(arguments, strip);
      auto inputs = Pass::gather(arguments, strip, turns - 1);
      Wide product[1]{};
#pragma unroll 1
      for (int turn = turns - 1; turn >= 0; --turn) {
        if (is_worker()) {
          pass.advance(turn, inputs, product, [&](const Wide(&gradients)[Cell::kGates]) {
#pragma unroll
            for (int gate = 0; gate < Cell::kGates; ++gate) {
              loop.put_operand(row(), gate * kTiling.units + unit(), gradients[gate]);
            }
          });
#pragma unroll
          for (int slot = 0; slot < Cell::kSlots; ++slot) bias_sums[slot] += pass.gradients[slot];
          Pass::prefetch(arguments, strip, turn - kTurnsAhead);
          inputs = Pass::gather(arguments, strip, turn - 1);
        }
        loop.multiply();
        product[0] = loop.receive_sum();
      }
      pass.finish(product[0]);
    });
    if (arguments.bias_sums != nullptr) loop.add_rows(bias_sums, arguments.bias_sums);
  }

 private:
  static constexpr int kWidth = kTiling.width();
  static constexpr bool kIsAlone = kTiling.slices() == 1;
  static constexpr int kTurnsAhead = 4;  // Enough to hide the latency of device memory.

  using Place = Strip<Element, kWidth, kAligned>;
  using Wide = Place::Wide;

  struct Shared {
    alignas(16) u32 operands[kTiling.rows * kTiling.operand_pitch()];
    alignas(16) float sums[kTiling.sum_words()];  // [split][row][line]
  };
  static_assert(sizeof(Shared) == kTiling.shared_bytes());

  KEEL_DEVICE Loop(const Tensors& tensors, const void* weights, u32* mail)
      : tensors_(tensors),
        weights_(weights, first_unit()),
        mail_(mail, group(), groups(), kTiling.sent_words()) {
    __builtin_assume(threadIdx.x < kThreads);
    // The padding of the terms stays zero.
    for (int i = threadIdx.x; i < sizeof(shared_.operands) / 4; i += kThreads) {
      shared_.operands[i] = 0;
    }
    __syncthreads();
  }

  KEEL_DEVICE static int groups() { return gridDim.x / kTiling.slices(); }
  KEEL_DEVICE static int group() { return blockIdx.x / kTiling.slices(); }
  KEEL_DEVICE static int slice() { return blockIdx.x % kTiling.slices(); }
  KEEL_DEVICE static int first_unit() { return slice() * kTiling.units; }

  // This thread's strip, within the block.
  KEEL_DEVICE static bool is_worker() {
    return kTiling.strips() == kThreads || threadIdx.x < kTiling.strips();
  }
  KEEL_DEVICE static int row() { return threadIdx.x * kWidth / kTiling.units; }
  KEEL_DEVICE static int unit() { return threadIdx.x * kWidth % kTiling.units; }

  // Packed sequences come longest first, so the groups take the tiles back and forth.
  template <class Visit>
  KEEL_DEVICE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int wave = 0;; ++wave) {
      const i64 tile = i64{wave} * groups() + (wave % 2 == 0 ? group() : groups() - 1 - group());
      if (tile * kTiling.rows >= tensors_.batch) return;
      const int first = static_cast<int>(tile) * kTiling.rows;
      const Place strip(tensors_, is_worker() ? first + row() : tensors_.batch,
                        first_unit() + unit(), kTiling.hidden);
      visit(strip, tensors_.lengths != nullptr ? tensors_.lengths[first] : tensors_.steps);
    }
  }

  template <int kCount>
  KEEL_DEVICE void put_operand(int row, int term, const Values<float, kCount>& values) const {
    auto* to = reinterpret_cast<Element*>(shared_.operands + row * kTiling.operand_pitch()) + term;
    if constexpr (kSame<Element, float>) {
      *reinterpret_cast<Words<kCount>*>(to) = rounded(values);
    } else if constexpr (kCount == 1) {
      *to = round_to<Element>(values[0]);
    } else {
      using Pairs = Words<kCount / 2>;
      *reinterpret_cast<Pairs*>(to) =
          __builtin_bit_cast(Pairs, Stored<Element, kCount, true>::of(values));
    }
  }

  // As floats that the operands' format holds exactly, and that so have room for a stamp.
  template <int kCount>
  KEEL_DEVICE static Words<kCount> rounded(const Values<float, kCount>& values) {
    Words<kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kSame<Element, float>) {
        result.words[i] = round_to_tf32(values[i]);
      } else {
        result.words[i] = __float_as_uint(static_cast<float>(round_to<Element>(values[i])));
      }
    }
    return result;
  }

  KEEL_DEVICE void send_state(const Wide& state) const {
    if (!is_worker()) return;
    if constexpr (kIsAlone) {
      put_operand(row(), unit(), state);
    } else {
      mail_.send(row() * kTiling.all_units() + first_unit() + unit(), rounded(state));
    }
  }

  KEEL_DEVICE void receive_state() {
    if constexpr (!kIsAlone) {
      constexpr int kWords = kTiling.received_words();
      constexpr int kStride = 4 * kThreads;
      const int first = 4 * threadIdx.x;
      mail_.receive<ceil_div(kWords, kStride), 4, kStride>(
          first, kWords % kStride == 0 || first < kWords % kStride, [&](int i, auto message) {
            const u32 index = first + i * kStride;
            put_operand(index / kTiling.all_units(), index % kTiling.all_units(),
                        __builtin_bit_cast(Values<float, 4>, message));
          });
      mail_.next_round();
    }
  }

  // A backward pass's mail is [owner][source][row][unit].
  KEEL_DEVICE void multiply() const {
    __syncthreads();
    weights_.multiply(shared_.operands, [&](int split, int row, u32 line, float2 sums) {
      if constexpr (kTiling.keeps_sums()) {
        *reinterpret_cast<float2*>(sum_at(split, row, line)) = sums;
      } else {
        const int source = slice() * kTiling.splits + split;
        mail_.send(line / kTiling.units * kTiling.received_words() +
                       (source * kTiling.rows + row) * kTiling.units + line % kTiling.units,
                   __builtin_bit_cast(Words<2>, sums));
      }
    });
    __syncthreads();
  }

  KEEL_DEVICE float* sum_at(int split, int row, int line) const {
    return shared_.sums + (split * kTiling.rows + row) * kTiling.sum_pitch() + line;
  }

  KEEL_DEVICE Wide own_sum(int gate) const {
    const auto part = [&](int split) {
      return *reinterpret_cast<const Wide*>(sum_at(split, row(), gate * kTiling.units + unit()));
    };
    Wide sum = part(0);
#pragma unroll
    for (int split = 1; split < kTiling.splits; ++split) sum += part(split);
    return sum;
  }

  KEEL_DEVICE Wide receive_sum() {
    Wide sum{};
    if constexpr (kIsAlone) {
      if (is_worker()) sum = own_sum(0);
    } else {
      if (is_worker()) {
        const int first = slice() * kTiling.received_words() + threadIdx.x * kWidth;
        mail_.receive<kTiling.sources(), kWidth, kTiling.rows * kTiling.units>(
            first, true, [&](int, auto message) { sum += __builtin_bit_cast(Wide, message); });
      }
      mail_.next_round();
    }
    return sum;
  }

  // Sums over the block's rows, into the group's part of `sums`.
  KEEL_DEVICE void add_rows(const Wide (&slots)[Cell::kSlots], float* sums) const {
    constexpr int kColumns = Cell::kSlots * kTiling.units;
    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots && is_worker(); ++slot) {
      *reinterpret_cast<Wide*>(shared_.sums + row() * kColumns + slot * kTiling.units + unit()) =
          slots[slot];
    }
    __syncthreads();
    for (int column = threadIdx.x; column < kColumns; column += kThreads) {
      float sum = 0;
      for (int row = 0; row < kTiling.rows; ++row) sum += shared_.sums[row * kColumns + column];
      if (const int unit = first_unit() + column % kTiling.units; unit < kTiling.hidden) {
        sums[(group() * Cell::kSlots + column / kTiling.units) * kTiling.hidden + unit] = sum;
      }
    }
  }

  const Tensors& tensors_;
  Shared& shared_ = shared_storage<Shared>();
  const Weights<Element, kTiling> weights_;
  Mail mail_;
};

}  // namespace keel::rnn::cuda::resident
