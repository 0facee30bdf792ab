// The pairs that a thread holds in a tile, and what the program and dropout make of them.
#pragma once

#include "attention/cuda/kernels/dropout.cuh"
#include "attention/sm80/kernels/sweep.cuh"

namespace keel::attention::sm80 {

// A pair as a program sees it. These kernels are slow enough to read tables from global memory.
template <class Program>
struct TablePair {
  const ProgramArguments& program;
  int batch;
  int head;
  int query;
  int key;
  int distance;
  bool in_full_block;

  // Constant steps from one pair show the compiler which pairs lie on the same diagonal.
  KEEL_DEVICE TablePair moved(int queries, int keys) const {
    return {program,      batch, head, query + queries, key + keys, distance + (queries - keys),
            in_full_block};
  }

  KEEL_DEVICE bool exists() const { return (query < program.queries) & (key < program.keys); }

  template <class Table>
  KEEL_DEVICE auto read() const {
    const int index = Table::kAxis == Axis::kQuery      ? query
                      : Table::kAxis == Axis::kKey      ? key
                      : Table::kAxis == Axis::kDistance ? distance
                                                        : 0;
    return (Table::values(program, batch, head) + Table::origin(program))[index];
  }

  KEEL_DEVICE int block_state() const {
    if constexpr (Program::kBlocks == Blocks::kWholeTiles) {
      return in_full_block ? kFullBlock : kPartialBlock;
    }
    return cuda::block_state(program.blocks, batch, head,
                             u32(op::min(query, program.queries - 1)) / program.blocks.query_block,
                             u32(op::min(key, program.keys - 1)) / program.blocks.key_block);
  }
};

// In the order of an Accumulator. Its rows are queries, or keys if `kTransposed`.
template <class Program, int kColumns, bool kTransposed>
class Pairs {
 public:
  using Values = Accumulator<kColumns>;

  // `first_row` is the warp's, within the tile.
  KEEL_DEVICE Pairs(const Operands& operands, const Tile& tile, int first_row)
      : operands_(operands), masked_(tile.masked), first_(first_pair(operands, tile, first_row)) {}

  KEEL_DEVICE TablePair<Program> operator[](int i) const {
    return kTransposed ? first_.moved(Values::column_offset(i), Values::row_offset(i))
                       : first_.moved(Values::row_offset(i), Values::column_offset(i));
  }

  // Rounded here, so that no pass fuses the product with the program's first sum.
  KEEL_DEVICE float scaled(float product) const { return __fmul_rn(product, operands_.scale); }

  // The modified scores, with -inf for the pairs that take no part.
  KEEL_DEVICE Values scores(const Values& products) const {
    Values scores;
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) {
      const float score = Program::score((*this)[i], scaled(products[i]));
      scores[i] = (*this)[i].exists() ? score : -kInfinity;
    }
    if (masked_) {
#pragma unroll
      for (int i = 0; i < Values::kSize; ++i) {
        scores[i] = Program::keep((*this)[i]) ? scores[i] : -kInfinity;
      }
    }
    return scores;
  }

  // Applies dropout to each of `matrices`.
  KEEL_DEVICE void drop_out(auto&... matrices) const {
    const u64 kept = kept_by_dropout<kColumns, kTransposed>(
        operands_.dropout, {first_.batch, first_.head, first_.query, first_.key});
    (drop(matrices, kept, operands_.dropout.rule.scale), ...);
  }

 private:
  KEEL_DEVICE static TablePair<Program> first_pair(const Operands& operands, const Tile& tile,
                                                   int first_row) {
    const int row = first_row + Values::first_row();
    const int query = tile.corner.query + (kTransposed ? Values::first_column() : row);
    const int key = tile.corner.key + (kTransposed ? row : Values::first_column());
    __builtin_assume(query >= 0 && key >= 0);
    return {operands.program, tile.corner.batch, tile.corner.head, query, key,
            query - key,      tile.in_full_block};
  }

  const Operands& operands_;
  bool masked_;
  TablePair<Program> first_;
};

}  // namespace keel::attention::sm80
