// Block states against a look at every pair.
#include <array>
#include <cmath>
#include <limits>

#include "attention/cpu/block_classifier.h"
#include "attention/cpu/examples.h"
#include "base/each_target.h"
#include "keel/attention.h"

namespace keel::attention::cpu {
namespace {

constexpr int64_t kBatches = 2;
constexpr int64_t kHeads = 2;

HostTensor classify(const Example& example, const Grid& grid, int64_t batches, int64_t heads) {
  HostTensor states(DType::kUInt8, {batches, heads, grid.rows(), grid.columns()});
  Context context;
  context.threads = 2;
  attention::classify_blocks({example.program, views_of(example.captures)}, grid.queries, grid.keys,
                             {states.view(), grid.query_block, grid.key_block}, context);
  return states;
}

// `block` counts in blocks.
BlockState state_by_counting(const Example& example, const Grid& grid, Pair block) {
  int64_t kept = 0;
  const int64_t query_end = std::min((block.query + 1) * grid.query_block, grid.queries);
  const int64_t key_end = std::min((block.key + 1) * grid.key_block, grid.keys);
  for (int64_t query = block.query * grid.query_block; query < query_end; ++query) {
    for (int64_t key = block.key * grid.key_block; key < key_end; ++key) {
      kept += example.keep({block.batch, block.head, query, key}) ? 1 : 0;
    }
  }
  if (kept == 0) return BlockState::kEmpty;
  return kept == grid.query_block * grid.key_block ? BlockState::kFull : BlockState::kPartial;
}

// Keeps the pairs with time[key] <= time[query], where one time is NaN.
Example earlier_times(int64_t length) {
  const auto time = [](int64_t position) {
    return position == 140 ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(position);
  };
  const HostTensor times(DType::kFloat32, {length});
  for (int64_t position = 0; position < length; ++position) times.set(position, time(position));
  return {
      .program = after_leaves("load float 0 4\nload float 0 3\nless_equal bool 7 8\nreturn 0 9\n"),
      .captures = {times},
      .keep = [time](Pair p) { return time(p.key) <= time(p.query); }};
}

KEEL_ON_EACH_TARGET(CpuBlocks);

TEST_P(CpuBlocks, StatesAreExactAtSeveralBlockSizes) {
  for (const Example& example : {Example{}, causal_alibi(), window(100), dilated(), checkerboard(),
                                 documents(kBatches, 400), earlier_times(400)}) {
    for (const Grid& grid : {Grid{400, 384, 128, 128}, Grid{333, 400, 48, 20}, Grid{70, 90, 1, 1},
                             Grid{400, 70, 7, 1000}}) {
      SCOPED_TRACE(testing::Message()
                   << example.program << grid.query_block << " x " << grid.key_block);
      const HostTensor states = classify(example, grid, kBatches, kHeads);
      for (int64_t index = 0; index < states.view().numel(); ++index) {
        const int64_t row = index / grid.columns();
        const Pair block{row / grid.rows() / kHeads, row / grid.rows() % kHeads, row % grid.rows(),
                         index % grid.columns()};
        ASSERT_EQ(states.element<BlockState>(index), state_by_counting(example, grid, block))
            << "block " << index;
      }
    }
  }
}

// With 2^36 pairs, this ends only because range analysis settles the blocks.
TEST_P(CpuBlocks, ALongContextNeedsNoLookAtEachPair) {
  const Grid grid{1 << 18, 1 << 18, 512, 512};
  const std::vector<uint8_t> states = classify(causal_alibi(), grid, 1, 1).bytes();
  EXPECT_EQ(std::ranges::count(states, static_cast<uint8_t>(BlockState::kPartial)), 512);
  EXPECT_EQ(std::ranges::count(states, static_cast<uint8_t>(BlockState::kFull)), 512 * 511 / 2);
}

// Range analysis alone, on one example.
class Analysis {
 public:
  explicit Analysis(const Example& example)
      : captures_(views_of(example.captures)),
        program_(compile(example.program, signature_of(captures_))),
        routines_(*program_, {.captures = captures_}, best_kernels()),
        classifier_(routines_) {}

  std::span<const KeptBlock> kept_blocks(const Grid& grid, int64_t row) {
    return classifier_.kept_blocks({grid, 0, 0, row}, {0, grid.columns() - 1});
  }

 private:
  static Signature signature_of(std::span<const TensorView> captures) {
    Signature signature;
    for (const TensorView& capture : captures) {
      signature.captures.push_back({capture.dtype, capture.rank});
    }
    return signature;
  }

  std::vector<TensorView> captures_;
  std::shared_ptr<const Program> program_;
  MaskRoutines routines_;
  BlockClassifier classifier_;
};

TEST_P(CpuBlocks, RangeAnalysisAloneFindsTheEmptyTiles) {
  const Grid grid{1024, 1024};
  for (const Example& example : {causal_alibi(), window(100), dilated(), documents(1, 1024)}) {
    SCOPED_TRACE(example.program);
    Analysis analysis(example);
    for (int64_t row = 0; row < grid.rows(); ++row) {
      std::vector verdicts(grid.columns(), BlockState::kEmpty);
      for (const KeptBlock& block : analysis.kept_blocks(grid, row)) {
        verdicts[block.column] = block.is_full ? BlockState::kFull : BlockState::kPartial;
      }
      for (int64_t column = 0; column < grid.columns(); ++column) {
        ASSERT_EQ(verdicts[column], state_by_counting(example, grid, {0, 0, row, column}))
            << row << ", " << column;
      }
    }
  }
}

// A band's row of blocks runs from the first key of its first query to the last key of its last.
IntRange columns_of_band(const Example& example, const Grid& grid, int64_t row) {
  const int64_t first = row * grid.query_block;
  const int64_t last = first + grid.query_block - 1;
  IntRange keys{first, last};
  while (keys.lower > 0 && example.keep({0, 0, first, keys.lower - 1})) --keys.lower;
  while (keys.upper + 1 < grid.keys && example.keep({0, 0, last, keys.upper + 1})) ++keys.upper;
  return {keys.lower / grid.key_block, keys.upper / grid.key_block};
}

// With 2^30 blocks, this ends in time only because long runs of them are skipped at once.
TEST(CpuBlockSearch, ARowOfALongBandCostsAboutAsMuchAsItsKeptBlocks) {
  const Grid grid{1 << 20, 1 << 20, 128, 8};
  for (const Example& example : {window(100), documents(1, grid.keys)}) {
    SCOPED_TRACE(example.program);
    Analysis analysis(example);
    for (int64_t row = 0; row < grid.rows(); ++row) {
      const auto [first, last] = columns_of_band(example, grid, row);
      const std::span<const KeptBlock> kept = analysis.kept_blocks(grid, row);
      ASSERT_EQ(std::ssize(kept), last - first + 1) << row;
      ASSERT_EQ(kept.front().column, first) << row;
      ASSERT_EQ(kept.back().column, last) << row;
    }
  }
}

}  // namespace
}  // namespace keel::attention::cpu
