// The pairs that a thread holds in a tile, and what the program and dropout make of them.
#pragma once

#include "attention/cuda/kernels/dropout.cuh"
#include "attention/sm80/kernels/stages.cuh"

namespace keel::attention::sm80 {

// A pair as a program sees it. It reads tables through L1, which saves shared memory.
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

  template <class Table>
  KEEL_DEVICE auto read() const {
    const int index = Table::kAxis == Axis::kQuery      ? query
                      : Table::kAxis == Axis::kKey      ? key
                      : Table::kAxis == Axis::kDistance ? distance
                                                        : 0;
    return __ldg(Table::values(program, batch, head) + Table::origin(program, batch) + index);
  }

  KEEL_DEVICE int block_state() const {
    if constexpr (Program::kBlocks == Blocks::kWholeTiles) {
      return in_full_block ? kFullBlock : kPartialBlock;
    }
    return nearest_block_state(program, {batch, head, query, key});
  }
};

// In the order of an Accumulator. Its rows are queries, or keys if `kTransposed`.
template <class Program, int kColumns, bool kTransposed>
class Pairs {
 public:
  using Values = Accumulator<kColumns>;

  // `first_row` and `first_column` are the warp's, within the tile.
  KEEL_DEVICE Pairs(const CallArguments& call, const Sequence& sequence, const Tile& tile,
                    int first_row, int first_column = 0)
      : Pairs(call, sequence, tile,
              first_pair(call.program, tile, first_row + Values::first_row(),
                         first_column + Values::first_column())) {}

  KEEL_DEVICE TablePair<Program> operator[](int i) const {
    return moved(Values::row_offset(i), Values::column_offset(i));
  }

  // The same pairs in a strip further down.
  KEEL_DEVICE Pairs strip(int index) const {
    return {call_, sequence_, tile_, moved(index * kStripRows, 0)};
  }

  // Rounded here, so that no pass fuses the product with the program's first sum.
  KEEL_DEVICE float scaled(float product) const { return __fmul_rn(product, call_.scale); }

  // Turns products into modified scores, or leaves them unscaled if the program is unmodified.
  // Pairs that take no part get -inf.
  template <int kStrips>
  KEEL_DEVICE void modify(Values (&strips)[kStrips]) const {
    const auto update = [&](auto result) {
#pragma unroll
      for (int index = 0; index < kStrips; ++index) {
#pragma unroll
        for (int i = 0; i < Values::kSize; ++i) {
          strips[index][i] = result(strip(index)[i], strips[index][i]);
        }
      }
    };
    if constexpr (!Program::kUnmodified) {
      update(
          [&](const auto& pair, float product) { return Program::score(pair, scaled(product)); });
    }
    if constexpr (Program::kPaged) {
      const auto holes = find_holes<Program, kColumns>(call_.program, sequence_, tile_.corner.key);
      if (holes.any()) {
#pragma unroll
        for (Values& scores : strips) hide_holes(scores, holes);
      }
    }
    if (tile_.is(Tile::kMasked)) {
      update(
          [](const auto& pair, float score) { return Program::keep(pair) ? score : -kInfinity; });
    }
    if (tile_.is(Tile::kClipped)) {
#pragma unroll
      for (int index = 0; index < kStrips; ++index) {
        hide_invalid(strips[index], strip(index).validity());
      }
    }
  }

  KEEL_DEVICE ValidPairs<Program, kTransposed> validity() const {
    const TablePair<Program> first = (*this)[0];
    return {call_.program, sequence_, first.query, first.key};
  }

  // A bit for each pair that dropout keeps.
  KEEL_DEVICE u64 survivors() const {
    return kept_by_dropout<kColumns, kTransposed>(
        call_.dropout, {first_.batch, first_.head, first_.query, first_.key});
  }

 private:
  KEEL_DEVICE Pairs(const CallArguments& call, const Sequence& sequence, const Tile& tile,
                    const TablePair<Program>& first)
      : call_(call), sequence_(sequence), tile_(tile), first_(first) {}

  KEEL_DEVICE static TablePair<Program> first_pair(const ProgramArguments& program,
                                                   const Tile& tile, int row, int column) {
    const int query = tile.corner.query + (kTransposed ? column : row);
    const int key = tile.corner.key + (kTransposed ? row : column);
    __builtin_assume(query >= 0 && key >= 0);
    return {program, tile.corner.batch, tile.corner.head,           query,
            key,     query - key,       tile.is(Tile::kInFullBlock)};
  }

  KEEL_DEVICE TablePair<Program> moved(int rows, int columns) const {
    return kTransposed ? first_.moved(columns, rows) : first_.moved(rows, columns);
  }

  const CallArguments& call_;
  const Sequence& sequence_;
  const Tile& tile_;
  TablePair<Program> first_;
};

}  // namespace keel::attention::sm80
