// A product of plain matrices, streamed through shared memory. A thread block holds 128 lines of
// each operand, a few terms at a time, and each warp multiplies 32 of one's by 64 of the other's.
#pragma once

#include "device/memory.cuh"
#include "rnn/sm80/kernels/arithmetic.cuh"
#include "rnn/sm80/kernels/site.cuh"

namespace keel::rnn::sm80 {

// Of an operand whose terms are neighbours in memory. Chunks of 16 bytes change places within a
// line, so that the lines that a warp reads at once lie in different banks.
template <class Element, bool kAligned = true>
struct LinePanel {
  static constexpr int kTerms = kPanelLineBytes / sizeof(Element);

  KEEL_DEVICE static u32 offset(u32 line, u32 byte) {
    return line * kPanelLineBytes + (byte ^ ((line % 2 * 4 + (line & 2)) * 16));
  }

  // `line_at(line)` is where a line starts in memory, or null for zeros.
  template <class LineAt>
  KEEL_DEVICE void start_filling(LineAt line_at, i64 first_term, i64 terms) {
    constexpr u32 kCopy = kAligned ? 16 : 4;
    constexpr u32 kCopiesPerLine = kPanelLineBytes / kCopy;
    const u32 byte = threadIdx.x % kCopiesPerLine * kCopy;
    const i64 term = first_term + byte / sizeof(Element);
#pragma unroll
    for (u32 first = 0; first < kPanelLines; first += kThreads / kCopiesPerLine) {
      const u32 line = first + threadIdx.x / kCopiesPerLine;
      const Element* start = line_at(line);
      start_copy<kCopy>(start != nullptr && term < terms,
                        shared_address(bytes) + offset(line, byte), start + term);
    }
  }

  KEEL_DEVICE Stored<Element, true> read(int line_tile, int term_tile) const {
    struct alignas(4 * sizeof(Element)) Four {
      u32 words[sizeof(Element)];
    };
    struct {
      Four rows[2];
    } patch;
    const u32 byte = (term_tile * kPatchSide + lane_index() % 4 * 4) * sizeof(Element);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 line = line_tile * kPatchSide + lane_index() / 4 + 8 * i;
      patch.rows[i] = *reinterpret_cast<const Four*>(bytes + offset(line, byte));
    }
    return __builtin_bit_cast(Stored<Element, true>, patch);
  }

  alignas(16) u8 bytes[kPanelLines * kPanelLineBytes];
};

// Of a float32 operand whose lines are neighbours in memory.
template <bool kAligned>
struct TermPanel {
  static constexpr int kTerms = LinePanel<float>::kTerms;

  KEEL_DEVICE static u32 index(u32 term, u32 line) {
    return term * kPanelLines + (line ^ (term / 4 % 4 * 8));
  }

  KEEL_DEVICE void start_filling(const float* first, i64 stride, i64 lines, i64 terms) {
    constexpr u32 kCopy = kAligned ? 4 : 1;
    constexpr u32 kCopiesPerTerm = kPanelLines / kCopy;
    const u32 line = threadIdx.x % kCopiesPerTerm * kCopy;
#pragma unroll
    for (u32 first_term = 0; first_term < kTerms; first_term += kThreads / kCopiesPerTerm) {
      const u32 term = first_term + threadIdx.x / kCopiesPerTerm;
      start_copy<4 * kCopy>(line < lines && term < terms,
                            shared_address(&values[index(term, line)]),
                            first + term * stride + line);
    }
  }

  KEEL_DEVICE Stored<float, true> read(int line_tile, int term_tile) const {
    Stored<float, true> patch;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      patch.words[i / 4][i % 4] =
          values[index(term_tile * kPatchSide + lane_index() % 4 * 4 + i % 4,
                       line_tile * kPatchSide + lane_index() / 4 + 8 * (i / 4))];
    }
    return patch;
  }

  alignas(16) u32 values[kTerms * kPanelLines];
};

template <class Arithmetic, class Left, class Right>
class PanelProduct {
 public:
  static constexpr int kRowTiles = 2;
  static constexpr int kColumnTiles = 4;

  struct Stage {
    Left left;
    Right right;
  };

  KEEL_DEVICE int first_row_tile() const { return warp_ / 2 * kRowTiles; }
  KEEL_DEVICE int first_column_tile() const { return warp_ % 2 * kColumnTiles; }

  // `fill(stage, index)` starts the copies of a stage, and `use(stage, index)` calls `add`.
  template <class Fill, class Use>
  KEEL_DEVICE static void stream(int count, Fill fill, Use use) {
    auto& stages = shared_storage<Stage[kPanelStages]>();
    static_assert(sizeof(stages) == kPanelSharedBytes);
#pragma unroll 1
    for (int index = 1 - kPanelStages; index < count; ++index) {
      await_copies<kPanelStages - 2>();
      __syncthreads();  // This stage is whole, and everyone has left the one before.
      const int ahead = index + kPanelStages - 1;
      if (ahead < count) fill(stages[ahead % kPanelStages], ahead);
      commit_copies();
      if (index >= 0) use(stages[index % kPanelStages], index);
    }
  }

  template <int kUsedColumnTiles = kColumnTiles>
  KEEL_DEVICE void add(const Stage& stage) {
#pragma unroll
    for (int terms = 0; terms < Left::kTerms / kPatchSide; ++terms) {
      typename Arithmetic::Operand rows[kRowTiles];
#pragma unroll
      for (int row = 0; row < kRowTiles; ++row) {
        rows[row] = Arithmetic::encode(stage.left.read(first_row_tile() + row, terms));
      }
#pragma unroll
      for (int column = 0; column < kUsedColumnTiles; ++column) {
        const auto block =
            Arithmetic::encode_weights(stage.right.read(first_column_tile() + column, terms));
#pragma unroll
        for (int row = 0; row < kRowTiles; ++row) {
          Arithmetic::add_product(sums[row][column], rows[row], block);
        }
      }
    }
  }

  Sums<typename Arithmetic::Sum> sums[kRowTiles][kColumnTiles]{};

 private:
  int warp_ = warp_index();
};

}  // namespace keel::rnn::sm80
