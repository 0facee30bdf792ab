// Compiles the kernels with NVRTC, which needs no GPU, and reads ptxas's report.
#include <gtest/gtest.h>

#include <array>

#include "attention/cuda/examples.h"
#include "attention/sm80/source.h"
#include "attention/sm90/source.h"
#include "jit/cards.h"
#include "jit/every_card.h"
#include "jit/full_speed.h"

namespace keel::attention::compiler_test {
namespace {

using jit::expect_full_speed;
using sm90::Blocks;
using sm90::Pass;

class Kernels : public testing::Test, public KernelTracer {
 protected:
  jit::Source source(Value score, Value mask, sm90::Variant variant) const {
    const auto program = program_for(score, mask, variant);
    variant.keeps_score = program->graph[program->score].op == Op::kScore;
    const cuda::SourceOf source_of = variant.pass == Pass::kClassify    ? cuda::classify_source
                                     : variant.dtype == DType::kFloat32 ? sm80::program_source
                                                                        : sm90::program_source;
    return source_of(*program, variant, cards::kH100);
  }

  void expect_both_passes_at_full_speed(Value score, Value mask, Blocks blocks = Blocks::kNone,
                                        DType dtype = DType::kBFloat16, int head_dim = 128) const {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      expect_full_speed(source(score, mask, {pass, dtype, head_dim, blocks}));
    }
  }

  Value d = abs(q - k);
  Value alibi = s - to_float(d) * call(Op::kExp2, -(to_float(h) + 1));
};

TEST_F(Kernels, EachDtypeAndHeadDimensionRunsAtFullSpeed) {
  const std::array<std::pair<DType, int>, 4> kinds{{{DType::kBFloat16, 128},
                                                    {DType::kBFloat16, 64},
                                                    {DType::kFloat16, 128},
                                                    {DType::kFloat16, 64}}};
  for (const auto& [dtype, head_dim] : jit::sample(kinds)) {
    expect_both_passes_at_full_speed(s, always, Blocks::kNone, dtype, head_dim);
    expect_full_speed(sm90::finish_source({.dtype = dtype, .head_dim = head_dim}, cards::kH100));
  }
}

// At a width of 128, dK and dV take half the registers, and most programs spill a few.
TEST_F(Kernels, Float32OfWidth64RunsAtFullSpeed) {
  expect_both_passes_at_full_speed(s, k <= q, Blocks::kWholeTiles, DType::kFloat32, 64);
}

TEST_F(Kernels, TheReferenceScoresRunAtFullSpeed) {
  const std::array scores{s + to_float(d),
                          s + to_float(d * 2),
                          s * 2,
                          alibi,
                          s + to_float(q + k) * 0.01,
                          s * call(Op::kExp, to_float(d) * -0.1),
                          s + call(Op::kSin, to_float(q - k) * 6.2831853 / 64) * 0.1,
                          s - call(Op::kLog, to_float(d) + 1)};
  for (const Value score : jit::sample(scores)) expect_both_passes_at_full_speed(score, always);
}

TEST_F(Kernels, TheReferenceMasksRunAtFullSpeed) {
  const std::array masks{k <= q,
                         d <= 256,
                         equal(q / 64, k / 64),
                         equal((q + k) % 2, 0),
                         equal(h % 2, 0) & (k <= q),
                         equal(k % 4, 0) | equal(q, k),
                         (k <= q) | (k < 4),
                         equal(d & (d - 1), 0)};
  for (const Value mask : jit::sample(masks)) {
    expect_both_passes_at_full_speed(s, mask, Blocks::kWholeTiles);
  }
}

TEST_F(Kernels, FittedTilesRunAtFullSpeed) {
  for (const Pass pass : jit::sample(std::array{Pass::kForward, Pass::kBackward})) {
    expect_full_speed(
        source(s, equal(k % 4, 0) | equal(q, k),
               {.pass = pass, .head_dim = 128, .blocks = Blocks::kAnySize, .period = 4}));
    expect_full_speed(source(alibi, equal(d % 3, 0), {.pass = pass, .head_dim = 64, .period = 3}));
  }
  expect_full_speed(source(s, d <= 32, {.head_dim = 128, .halves_keys = true}));
}

TEST_F(Kernels, NarrowHeadsRunAtFullSpeedWithKeysInRegistersOrNot) {
  const Value documents = causal_documents();
  sm90::Variant variant{.pass = Pass::kBackward, .head_dim = 64, .blocks = Blocks::kWholeTiles};
  expect_full_speed(source(s, documents, variant));
  expect_full_speed(source(s, equal(q / 64, k / 64) | (k < 4), variant));
  variant.drops = variant.takes_turns = true;
  expect_full_speed(source(alibi, k <= q, variant));
}

TEST_F(Kernels, WideHeadsRunAtFullSpeed) {
  expect_both_passes_at_full_speed(s, k <= q, Blocks::kNone, DType::kBFloat16, 256);
  expect_full_speed(sm90::finish_source({.head_dim = 256}, cards::kH100));
}

TEST_F(Kernels, ForwardDropoutMaxScoresAndTurnsRunAtFullSpeed) {
  expect_full_speed(source(s, always, {.head_dim = 128, .drops = true, .finds_max_scores = true}));
  expect_full_speed(
      source(s, always, {.pass = Pass::kBackward, .head_dim = 128, .takes_turns = true}));
}

TEST_F(Kernels, ALearnedRelativeBiasRunsAtFullSpeed) {
  trains = true;
  expect_both_passes_at_full_speed(s + load(kFloats, d), always);
}

TEST_F(Kernels, EveryKindOfTrainedLoadCompiles) {
  trains = true;
  const Value score = s * load(kFloats, h) + load(kFloats, q) + load(kFloats, q * k);
  sm90::Variant variant{.pass = Pass::kBackward, .head_dim = 64, .drops = true};
  for (const bool is_deterministic : jit::sample(std::array{false, true})) {
    variant.takes_turns = variant.sums_exactly = is_deterministic;
    jit::expect_compiles(source(score, k <= q, variant));
  }
}

TEST_F(Kernels, PackedDocumentsWithAlibiRunAtFullSpeed) {
  const Value mask = causal_documents();
  expect_both_passes_at_full_speed(alibi, mask);
  expect_full_speed(source(s, mask, {.pass = Pass::kClassify}));
}

}  // namespace
}  // namespace keel::attention::compiler_test
