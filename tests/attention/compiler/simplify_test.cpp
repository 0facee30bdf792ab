#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "evaluator.h"
#include "tracer.h"

namespace keel::attention::compiler_test {
namespace {

class Simplify : public testing::Test, public Tracer {
 protected:
  std::string simplified(Value value, int index_bits = 24) const {
    const Value root = value.type == Type::kInt ? to_float(value) : value;
    return formula(compiled(root, signature_with(index_bits)),
                   root.type == Type::kBool ? &Program::keep : &Program::score);
  }

  IntRange range_of(Value value) const {
    const Program program = compiled(to_float(value));
    return program.ranges[program.graph[program.score].operands.at(0)];
  }
};

TEST_F(Simplify, FoldsConstantsAndIdentities) {
  EXPECT_EQ(simplified((s * 1 + 0) / (real(3) - 2)), "s");
  EXPECT_EQ(simplified(-(-s)), "s");
  EXPECT_EQ(simplified(q * 3 - q - q * 2 + 5), "5");
  EXPECT_EQ(simplified((q >= 0) & (k < q + 1 - 1)), "0 < (q - k)");
}

TEST_F(Simplify, SharesEqualSubexpressions) {
  EXPECT_EQ(simplified(call(Op::kExp, s + 1) * call(Op::kExp, real(1) + s)),
            "t0 = exp(s + 1)\nt0 * t0");
}

TEST_F(Simplify, LeavesInexactFloatAlgebraAlone) {
  EXPECT_EQ(simplified((s + 1) + 2), "(s + 1) + 2");
  EXPECT_EQ(simplified(s * 0), "s * 0");
  EXPECT_EQ(simplified(s - s), "s - s");
  EXPECT_EQ(simplified(s / 3), "s / 3");
}

TEST_F(Simplify, AvoidsDivisionByPowersOfTwo) {
  EXPECT_EQ(simplified(q / 64), "float(q >> 6)");
  EXPECT_EQ(simplified((q - k) % 4), "float((q - k) & 3)");
  EXPECT_EQ(simplified(s / 8), "s * 0.125");
}

TEST_F(Simplify, AvoidsPowers) {
  EXPECT_EQ(simplified(pow(s, 2)), "s * s");
  EXPECT_EQ(simplified(pow(s, -0.5)), "1 / sqrt(s)");
  EXPECT_EQ(simplified(pow(real(2), to_float(h))), "exp2(float(h))");
  EXPECT_EQ(simplified(pow(lift(h, 2), h)), "float(1 << h)");
  EXPECT_EQ(simplified(pow(real(10), s)), "exp2(s * 3.321928)");
}

TEST_F(Simplify, KeepsAnExactPowerWhereATableCanHoldIt) {
  EXPECT_EQ(simplified(pow(real(10), to_float(k))), "10 ** float(k)");
}

TEST_F(Simplify, RewrittenPowersStayClose) {
  for (const float constant : {-2.F, -1.F, -0.5F, 0.F, 0.25F, 0.5F, 1.F, 2.F, 3.F, 4.F, 5.F}) {
    const Program as_exponent = compiled(pow(s, constant));
    const Program as_base = compiled(pow(real(constant), s));
    for (const float x : {-3.F, -0.7F, 0.F, 0.3F, 1.F, 6.5F}) {
      const auto expect_close = [&](const Program& program, float expected) {
        const auto actual = static_cast<float>(run(program, {}, {.score = x})[program.score].real);
        EXPECT_TRUE(same(actual, expected) || std::abs(actual / expected - 1) < 1e-6)
            << to_string(program) << " at " << x;
      };
      expect_close(as_exponent, std::pow(x, constant));
      expect_close(as_base, std::pow(constant, x));
    }
  }
}

TEST_F(Simplify, CollapsesCastsThatLoseNothing) {
  EXPECT_EQ(simplified(to_float(to_int(load(kBools, k)))), "float(capture3[k])");
  EXPECT_EQ(simplified(to_int(to_float(q)) * k), "float(q * k)");
  EXPECT_EQ(simplified(to_int(to_float(q)) * k, 31), "float(k * int(float(q)))");
}

TEST_F(Simplify, FindsTheDistanceInSums) {
  EXPECT_EQ(simplified(abs(k - q)), "float(abs(q - k))");
  EXPECT_EQ(simplified((q + load(kInt64s, b)) - k), "float(capture1[b] + (q - k))");
  EXPECT_EQ(simplified(q * 2 - (k + 1) * 2), "float(((q - k) * 2) - 2)");
  EXPECT_EQ(simplified(max(q, k) - min(q, k)), "float(max(q - k, 0) - min(q - k, 0))");
  EXPECT_EQ(simplified(q + k), "float(q + k)");
}

TEST_F(Simplify, FindsTheDistanceInComparisons) {
  EXPECT_EQ(simplified(q >= k), "0 <= (q - k)");
  EXPECT_EQ(simplified(~(q < k)), "0 <= (q - k)");
  EXPECT_EQ(simplified(q - 256 <= k), "(q - k) <= 256");
  EXPECT_EQ(simplified(max(q - 256, 0) <= k), "(q - k) <= 256");
  EXPECT_EQ(simplified(equal(q, k)), "(q - k) == 0");
  EXPECT_EQ(simplified(k <= q + load(kInt32s, b)), "(-capture0[b]) <= (q - k)");
}

TEST_F(Simplify, LeavesAnInequalityThatMayOverflow) {
  EXPECT_EQ(simplified(k <= q + load(kInt64s, b)), "k <= (capture1[b] + q)");
}

TEST_F(Simplify, FindsTheDistanceInFloatsOnlyIfIndicesAreExact) {
  EXPECT_EQ(simplified(to_float(q) - to_float(k)), "float(q - k)");
  EXPECT_EQ(simplified(to_float(k) <= to_float(q)), "0 <= (q - k)");
  EXPECT_EQ(simplified(to_float(q) - to_float(k), 31), "float(q) - float(k)");
}

TEST_F(Simplify, GroupsAChainByAxis) {
  const Value causal_and_early = (q >= k) & (k < 9);
  EXPECT_EQ(simplified(causal_and_early & (q - k < 5) & (k > 2)),
            "((k < 9) & (2 < k)) & ((0 <= (q - k)) & ((q - k) < 5))");
}

TEST_F(Simplify, RangesAreTight) {
  constexpr int64_t kLast = (1 << 24) - 1;
  EXPECT_EQ(range_of(k - q), (IntRange{-kLast, kLast}));
  EXPECT_EQ(range_of(abs(q - k)), (IntRange{0, kLast}));
  EXPECT_EQ(range_of(q / 64), (IntRange{0, kLast / 64}));
  EXPECT_EQ(range_of(load(kInt32s, q)), (IntRange{INT32_MIN, INT32_MAX}));
  EXPECT_EQ(range_of(load(kInt64s, q) % 7), (IntRange{0, 6}));
  EXPECT_EQ(range_of(load(kInt64s, q) & 12), (IntRange{0, 12}));
  EXPECT_EQ(range_of(min(max(load(kInt64s, q), -3), 9)), (IntRange{-3, 9}));
  EXPECT_EQ(range_of(append(lines.get(), Op::kSize, Type::kInt, "0 0")), (IntRange{0, kLast}));
}

}  // namespace
}  // namespace keel::attention::compiler_test
