#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "evaluator.h"
#include "random_program.h"
#include "tracer.h"

namespace keel::attention::compiler_test {
namespace {

class Derivative : public testing::Test, public Tracer {
 protected:
  std::string slope(Value score) const { return formula(compiled(score), &Program::slope); }

  Program trained(Value score) const {
    Signature signature = signature_with();
    signature.captures[kFloats].trainable = true;
    return compiled(score, signature);
  }

  float slope_at(Value score, float at) const {
    const Program program = compiled(score);
    return run(program, {}, {.score = at})[program.slope].real;
  }
};

TEST_F(Derivative, OfALinearScoreIsAConstant) {
  EXPECT_EQ(slope(s + load(kFloats, q + k)), "1");
  EXPECT_EQ(slope(s * 2), "2");
  EXPECT_EQ(slope((to_float(q) - s) / 4), "-0.25");
  EXPECT_EQ(slope(where(q >= k, s, -kInf)), "1");
  EXPECT_EQ(slope(where(q >= k, s + 1, s - 1)), "1");
  EXPECT_EQ(slope(to_float(q)), "0");
}

TEST_F(Derivative, OfASoftCapReusesTheTanhAndCancelsTheCap) {
  EXPECT_EQ(to_string(compiled(call(Op::kTanh, s / 30) * 30)),
            "t0 = tanh(s / 30)\nscore = t0 * 30\nslope = 1 - (t0 * t0)\nkeep = true");
}

TEST_F(Derivative, ByALoadComesWithTheAxisOfItsIndices) {
  const auto axis = [&](Value index) {
    return trained(s + load(kFloats, index)).trainable_loads.at(0).axis();
  };
  EXPECT_EQ(axis(h), Axis::kNone);
  EXPECT_EQ(axis(q + b), Axis::kQuery);
  EXPECT_EQ(axis(load(kInt32s, k)), Axis::kKey);
  EXPECT_EQ(axis(load(kInt64s, q + 100 - k)), Axis::kDistance);
  EXPECT_EQ(axis(q + k), Axis::kMany);
  EXPECT_EQ(axis(to_int(s)), Axis::kMany);
}

TEST_F(Derivative, ByEachLoadIsSeparateAndStopsAtDetach) {
  const Value by_key = load(kFloats, k);
  Program program = trained(s * load(kFloats, q) + call(Op::kDetach, by_key) * by_key +
                            call(Op::kDetach, load(kFloats, h)));
  std::vector<std::string> slopes;
  for (const TrainableLoad& load : program.trainable_loads) {
    EXPECT_EQ(load.capture, kFloats);
    EXPECT_EQ(load.gradient, 0);
    program.slope = load.slope;
    slopes.push_back(formula(program, &Program::slope));
  }
  std::ranges::sort(slopes);
  EXPECT_EQ(slopes, (std::vector<std::string>{"capture2[k]", "s"}));
  EXPECT_TRUE(compiled(s + by_key).trainable_loads.empty());
}

TEST_F(Derivative, FollowsPyTorchAtKinks) {
  EXPECT_EQ(slope_at(abs(s), 0), 0);
  EXPECT_EQ(slope_at(max(s, 1), 1), 0.5);
  EXPECT_EQ(slope_at(min(s, s * 3), 0), 2);
  EXPECT_EQ(slope_at(pow(s, to_float(h)), 0), 0);
  EXPECT_EQ(slope_at(pow(to_float(h), s), 2), 0);
  EXPECT_EQ(slope_at(pow(s, 2), 0), 0);
  EXPECT_EQ(slope_at(pow(s, 0.5), 0), kInf);
}

TEST_F(Derivative, PassesThroughNarrowFormatsButNotThroughSteps) {
  EXPECT_EQ(slope(call(Op::kRoundToBFloat16, s)), "1");
  EXPECT_EQ(slope(call(Op::kRoundToFloat16, s)), "1");
  EXPECT_EQ(slope(call(Op::kFloor, s) + to_float(to_int(s))), "0");
  EXPECT_EQ(slope(s * call(Op::kDetach, s)), "s");
}

TEST_F(Derivative, IgnoresABranchThatIsNotTaken) {
  EXPECT_EQ(slope_at(where(s > 0, call(Op::kSqrt, s), s * 3), -1), 3);
  EXPECT_EQ(slope_at(call(Op::kSqrt, max(s, 0)), -1), 0);
  EXPECT_EQ(slope_at(s + call(Op::kSqrt, where(s > 0, s, 0)), -1), 1);
}

// A function of the score, both traced and as float64 arithmetic.
struct Twin {
  Value traced;
  std::function<double(double)> exact;
};

Twin random_twin(Dice& dice, const Tracer& tracer, int depth) {
  using Unary = std::pair<Op, double (*)(double)>;
  using Binary = std::pair<Op, double (*)(double, double)>;
  static const std::vector<Unary> kUnary{
      {Op::kAbs, std::fabs},    {Op::kSqrt, std::sqrt},
      {Op::kExp, std::exp},     {Op::kExp2, std::exp2},
      {Op::kExpm1, std::expm1}, {Op::kLog, std::log},
      {Op::kLog2, std::log2},   {Op::kLog1p, std::log1p},
      {Op::kSin, std::sin},     {Op::kCos, std::cos},
      {Op::kTan, std::tan},     {Op::kAsin, std::asin},
      {Op::kAcos, std::acos},   {Op::kAtan, std::atan},
      {Op::kSinh, std::sinh},   {Op::kCosh, std::cosh},
      {Op::kTanh, std::tanh},   {Op::kErf, std::erf},
      {Op::kErfc, std::erfc},   {Op::kNeg, [](double a) { return -a; }}};
  static const std::vector<Binary> kBinary{
      {Op::kAdd, [](double a, double b) { return a + b; }},
      {Op::kSub, [](double a, double b) { return a - b; }},
      {Op::kMul, [](double a, double b) { return a * b; }},
      {Op::kDiv, [](double a, double b) { return a / b; }},
      {Op::kMod, [](double a, double b) { return a - b * std::floor(a / b); }},
      {Op::kMin, std::fmin},
      {Op::kMax, std::fmax},
      {Op::kPow, std::pow},
      {Op::kFmod, std::fmod},
      {Op::kAtan2, std::atan2}};

  if (depth == 0) {
    if (!dice.one_in(3)) return {tracer.s, [](double s) { return s; }};
    const double constant = dice.pick({-2.0, -0.5, 0.75, 2.0, 3.0});
    return {tracer.real(constant), [constant](double) { return constant; }};
  }
  // Float32 cannot follow a value that is large or close to 0, 1 or -1. NaN skips the sample.
  const auto tame = [](double x) {
    return std::abs(x) < 30 && std::abs(x) > 0.01 && std::abs(std::abs(x) - 1) > 0.01 ? x : kNan;
  };
  const Twin a = random_twin(dice, tracer, depth - 1);
  if (dice.one_in(2)) {
    const Unary op = kUnary[dice.below(std::ssize(kUnary))];
    return {call(op.first, a.traced), [=](double s) { return tame(op.second(a.exact(s))); }};
  }
  const Twin b = random_twin(dice, tracer, static_cast<int>(dice.below(depth)));
  if (dice.one_in(8)) {
    return {where(tracer.s < 0.5, a.traced, b.traced),
            [=](double s) { return s < 0.5 ? a.exact(s) : b.exact(s); }};
  }
  const Binary op = kBinary[dice.below(std::ssize(kBinary))];
  return {call(op.first, a.traced, b.traced), [=](double s) {
            const double x = a.exact(s);
            const double y = b.exact(s);
            return std::isnan(x + y) ? kNan : tame(op.second(x, y));
          }};
}

TEST_F(Derivative, MatchesFiniteDifferencesInFloat64) {
  constexpr int kPrograms = 3000;
  constexpr double kStep = 1e-6;
  int checked = 0;
  for (int seed = 0; seed < kPrograms; ++seed) {
    Dice dice(seed);
    const Tracer tracer;
    const Twin twin = random_twin(dice, tracer, 1 + seed % 3);
    const Program program = tracer.compiled(twin.traced);
    for (const float at : {-1.37F, -0.41F, 0.23F, 0.83F, 1.91F}) {
      const double left = (twin.exact(at) - twin.exact(at - kStep)) / kStep;
      const double right = (twin.exact(at + kStep) - twin.exact(at)) / kStep;
      const bool is_smooth = std::abs(left - right) < 1e-4;
      if (!is_smooth) continue;
      ASSERT_NEAR(run(program, {}, {.score = at})[program.slope].real, (left + right) / 2,
                  1e-4 * (1 + std::abs(left)))
          << to_string(program) << " at " << at;
      ++checked;
    }
  }
  EXPECT_GT(checked, 3 * kPrograms);
}

}  // namespace
}  // namespace keel::attention::compiler_test
