// The back end on every instruction set and with several threads. The Python tests see only one.
#include "rnn/cpu/backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "base/calls.h"
#include "base/closeness.h"
#include "base/each_target.h"
#include "rnn/cpu/kernels.h"
#include "rnn/problem.h"

namespace keel::rnn::cpu {
namespace {

using Values = std::vector<double>;
using Shape = std::vector<int64_t>;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct Case {
  Problem problem;
  bool reverse = false;

  // In the order of `Gradients`.
  std::vector<Shape> arguments() const {
    const auto [t, b, i, h, p] = sizes();
    const int64_t rows = problem.gates() * h;
    const int64_t cells = problem.cell == Cell::kLstm ? h : 0;
    return {{t, b, i}, {rows, i},  {rows, p}, {rows},       {rows}, {problem.projects ? p : 0, h},
            {b, p},    {b, cells}, {t, b, p}, {t, b, cells}};
  }

  // In the order of `Upstream`.
  std::vector<Shape> results() const {
    const std::vector<Shape> all = arguments();
    return {all[8], all[9], all[6], all[7]};
  }

  std::array<int64_t, 5> sizes() const {
    return {problem.steps, problem.batch, problem.inputs, problem.hidden, problem.outputs};
  }

  static bool is_reset(int64_t row) { return row % 7 == 2; }
};

Case case_of(Cell cell, std::array<int64_t, 5> sizes, bool reverse) {
  const auto [t, b, i, h, p] = sizes;
  return {{cell, DType::kFloat64, Precision::kIeee, p != h, t, b, i, h, p}, reverse};
}

// Few rows, ragged vectors, several windows, a layer that threads split by unit, and empty ones.
std::vector<Case> cases() {
  return {case_of(Cell::kLstm, {2, 3, 21, 19, 19}, false),
          case_of(Cell::kGru, {3, 2, 5, 7, 7}, true),
          case_of(Cell::kGru, {23, 53, 16, 18, 18}, false),
          case_of(Cell::kLstm, {23, 53, 3, 18, 5}, true),
          case_of(Cell::kLstm, {3, 4, 70, 330, 144}, false),
          case_of(Cell::kGru, {5, 4, 2, 260, 260}, true),
          case_of(Cell::kLstm, {3, 4, 0, 5, 5}, true),
          case_of(Cell::kLstm, {0, 4, 2, 5, 3}, false),
          case_of(Cell::kGru, {3, 0, 2, 5, 5}, false)};
}

// NaN where `random` is null.
std::vector<Values> filled(const std::vector<Shape>& shapes, std::minstd_rand* random) {
  std::vector<Values> tensors;
  for (const Shape& shape : shapes) {
    Values& values = tensors.emplace_back(contiguous_view(nullptr, {}, shape).numel(), kNaN);
    std::uniform_real_distribution<float> uniform(-1, 1);
    const float scale = shape.size() == 2 && shape[1] > 100 ? 0.125 : 0.5;
    if (random) std::ranges::generate(values, [&] { return uniform(*random) * scale; });
  }
  return tensors;
}

template <typename Real>
struct Tensors {
  Tensors(const std::vector<Shape>& shapes, const std::vector<Values>& values) : shapes(shapes) {
    for (const Values& tensor : values) data.emplace_back(tensor.begin(), tensor.end());
  }
  explicit Tensors(const std::vector<Shape>& shapes) : Tensors(shapes, filled(shapes, nullptr)) {}

  TensorView operator[](size_t index) {
    const DType dtype = sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64;
    return contiguous_view(data[index].data(), dtype, shapes[index]);
  }
  std::optional<TensorView> unless_empty(size_t index) {
    return data[index].empty() ? std::nullopt : std::optional((*this)[index]);
  }
  State state(size_t index) { return {unless_empty(index), unless_empty(index + 1)}; }

  std::vector<Values> values() const {
    std::vector<Values> tensors;
    tensors.reserve(data.size());
    for (const auto& tensor : data) tensors.emplace_back(tensor.begin(), tensor.end());
    return tensors;
  }

  std::vector<Shape> shapes;
  std::vector<std::vector<Real>> data;
};

struct Outcome {
  std::vector<Values> results;
  std::vector<Values> gradients;
};

template <typename Real>
Outcome run(const Case& c, const std::vector<Values>& arguments,
            const std::vector<Values>& upstream, int threads = 1) {
  const auto [t, b, i, h, p] = c.sizes();
  std::vector<uint8_t> resets(t * b);
  for (int64_t row = 0; row < t * b; ++row) resets[row] = Case::is_reset(row);
  Tensors<Real> in(c.arguments(), arguments);
  Tensors<Real> up(c.results(), upstream);
  Tensors<Real> out(c.results());
  Tensors<Real> down(c.arguments());
  Tensors<Real> gates({Shape{t, b, slots_of(Cell::kLstm) * h}, Shape{}});
  const Layer layer{c.problem.cell,
                    Precision::kIeee,
                    c.reverse,
                    in[0],
                    in[1],
                    in[2],
                    in[3],
                    in[4],
                    in.unless_empty(5),
                    in.state(6),
                    contiguous_view(resets.data(), DType::kBool, {t, b}),
                    in.state(8)};
  const Trace trace{out[0], out.unless_empty(1), gates[0]};
  Context context;
  context.threads = threads;
  cpu::forward(layer, trace, out.state(2), context);
  cpu::backward(layer, trace, {up.state(0), up.state(2)},
                {down[0], down[1], down[2], down[3], down[4], down.unless_empty(5), down.state(6),
                 down.state(8)},
                context);
  return {out.values(), down.values()};
}

Values slice(const Values& values, int64_t row, int64_t size) {
  return {values.begin() + row * size, values.begin() + (row + 1) * size};
}

Values affine(const Values& matrix, const Values& vector, Values sums) {
  for (size_t i = 0; i < matrix.size(); ++i) {
    sums[i / vector.size()] += matrix[i] * vector[i % vector.size()];
  }
  return sums;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

std::vector<Values> step_loop(const Case& c, const std::vector<Values>& in) {
  const auto [steps, batch, inputs, h, p] = c.sizes();
  const int64_t cells = c.problem.cell == Cell::kLstm ? h : 0;
  std::vector<Values> out = filled(c.results(), nullptr);
  for (int64_t b = 0; b < batch; ++b) {
    Values hidden = slice(in[6], b, p);
    Values cell = slice(in[7], b, cells);
    for (int64_t turn = 0; turn < steps; ++turn) {
      const int64_t row = (c.reverse ? steps - 1 - turn : turn) * batch + b;
      const int64_t boundary = c.reverse ? row + batch : row;
      if (boundary < steps * batch && Case::is_reset(boundary)) {
        hidden = slice(in[8], boundary, p);
        cell = slice(in[9], boundary, cells);
      }
      const Values x = affine(in[1], slice(in[0], row, inputs), in[3]);
      const Values y = affine(in[2], hidden, in[4]);
      hidden.resize(h);
      for (int64_t u = 0; u < h; ++u) {
        const auto sum = [&, h = h](int gate) { return x[gate * h + u] + y[gate * h + u]; };
        if (cells > 0) {
          cell[u] = sigmoid(sum(1)) * cell[u] + sigmoid(sum(0)) * std::tanh(sum(2));
          hidden[u] = sigmoid(sum(3)) * std::tanh(cell[u]);
        } else {
          const double candidate = std::tanh(x[2 * h + u] + sigmoid(sum(0)) * y[2 * h + u]);
          hidden[u] = std::lerp(candidate, hidden[u], sigmoid(sum(1)));
        }
      }
      if (c.problem.projects) hidden = affine(in[5], hidden, Values(p));
      std::ranges::copy(hidden, out[0].begin() + row * p);
      std::ranges::copy(cell, out[1].begin() + row * cells);
    }
    std::ranges::copy(hidden, out[2].begin() + b * p);
    std::ranges::copy(cell, out[3].begin() + b * cells);
  }
  return out;
}

double dot(const std::vector<Values>& a, const std::vector<Values>& b) {
  double sum = 0;
  for (size_t k = 0; k < a.size(); ++k) {
    for (size_t i = 0; i < a[k].size(); ++i) sum += a[k][i] * b[k][i];
  }
  return sum;
}

// In ulps of each tensor's largest element.
template <typename Real>
void expect_close(const std::vector<Values>& got, const std::vector<Values>& want, double ulps) {
  for (size_t k = 0; k < want.size(); ++k) {
    const double ulp = largest_finite_magnitude(want[k]) * std::numeric_limits<Real>::epsilon();
    ASSERT_TRUE(are_near(got[k], want[k], ulps * ulp)) << "tensor " << k;
  }
}

TEST(RnnCpu, GradientsMatchDifferencesOfTheForwardPass) {
  constexpr double kNudge = 1e-6;
  std::minstd_rand random(1);
  for (const Case& c : cases()) {
    const auto arguments = filled(c.arguments(), &random);
    const auto upstream = filled(c.results(), &random);
    const auto directions = filled(c.arguments(), &random);
    const auto gradients = run<double>(c, arguments, upstream).gradients;
    for (size_t k = 0; k < arguments.size(); ++k) {
      const auto loss = [&](double nudge) {
        auto nudged = arguments;
        for (size_t i = 0; i < nudged[k].size(); ++i) nudged[k][i] += nudge * directions[k][i];
        return dot(run<double>(c, nudged, upstream).results, upstream);
      };
      EXPECT_NEAR(dot({gradients[k]}, {directions[k]}),
                  (loss(kNudge) - loss(-kNudge)) / (2 * kNudge), 1e-6)
          << "argument " << k << ", hidden " << c.problem.hidden;
    }
  }
}

KEEL_ON_EACH_TARGET(RnnKernels);

TEST_P(RnnKernels, BothPrecisionsMatchAStepLoopWithAnyNumberOfThreads) {
  std::minstd_rand random(2);
  for (const Case& c : cases()) {
    SCOPED_TRACE(c.problem.hidden);
    const auto arguments = filled(c.arguments(), &random);
    const auto upstream = filled(c.results(), &random);
    const Outcome exact = run<double>(c, arguments, upstream);
    expect_close<double>(exact.results, step_loop(c, arguments), 32);

    const Outcome single = run<float>(c, arguments, upstream);
    expect_close<float>(single.results, exact.results, 16);
    expect_close<float>(single.gradients, exact.gradients, 16);

    const Outcome threaded = run<float>(c, arguments, upstream, /*threads=*/3);
    EXPECT_TRUE(threaded.results == single.results);
    EXPECT_TRUE(threaded.gradients == single.gradients);
  }
}

// A GRU emits tanh(x) when its update gate is shut. With a candidate of 0 and a memory of 1, it
// emits the update gate.
template <typename Real>
Real activate(bool is_tanh, Real x) {
  std::array<Real, slots_of(Cell::kLstm) * kMaxLanes> gates{};
  const std::array<Real, slots_of(Cell::kLstm) * kMaxLanes> bias{};
  std::array<Real, kMaxLanes> memory{1};
  std::array<Real, kMaxLanes> emitted{};
  gates[kMaxLanes] = is_tanh ? -std::numeric_limits<Real>::infinity() : x;
  gates[2 * kMaxLanes] = is_tanh ? x : 0;
  best_kernels<Real>().advance(Cell::kGru,
                               {.rows = 1,
                                .units = 1,
                                .slot_stride = kMaxLanes,
                                .sums = {gates.data()},
                                .gates = {gates.data()},
                                .memory = {memory.data()},
                                .emitted = {emitted.data()}},
                               bias.data());
  return emitted[0];
}

template <typename Real>
void check_activations() {
  using Limits = std::numeric_limits<Real>;
  std::vector<Real> magnitudes{0, Limits::max(), Limits::infinity()};
  for (int i = -400; i < 400; ++i) magnitudes.push_back(std::exp2(i / 4.0));
  for (int i = -7000; i < 10000; ++i) magnitudes.push_back(std::exp2(i / 1000.0));
  for (const Real magnitude : magnitudes) {
    for (const long double x : {magnitude, -magnitude}) {
      for (const bool is_tanh : {false, true}) {
        const long double want = is_tanh ? std::tanh(x) : 1 / (1 + std::exp(-x));
        ASSERT_LE(std::abs(activate<Real>(is_tanh, x) - want),
                  2 * Limits::epsilon() * std::abs(want) + Limits::min())
            << (is_tanh ? "tanh of " : "sigmoid of ") << x;
      }
    }
  }
  EXPECT_TRUE(std::isnan(activate(false, Limits::quiet_NaN())));
  EXPECT_TRUE(std::isnan(activate(true, Limits::quiet_NaN())));
}

TEST_P(RnnKernels, ActivationsAreWithinFourUlpsFromZeroToInfinity) {
  check_activations<float>();
  check_activations<double>();
}

}  // namespace
}  // namespace keel::rnn::cpu
