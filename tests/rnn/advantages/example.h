// Rollouts in several layouts, and the scan as a plain loop in float64.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "rnn/advantages/layout.h"

namespace keel::rnn::advantages {

// Tensors are [batch, time, features]. `order` lists the inputs' dimensions from the innermost.
struct Geometry {
  std::array<int64_t, 3> sizes;
  std::array<int, 3> order;
};

inline constexpr std::array<Geometry, 7> kGeometries{{{{37, 131, 1}, {2, 1, 0}},
                                                      {{37, 131, 1}, {2, 0, 1}},
                                                      {{1, 1100, 1}, {2, 1, 0}},
                                                      {{150, 1, 1}, {2, 1, 0}},
                                                      {{5, 70, 3}, {2, 1, 0}},
                                                      {{2, 67, 19}, {2, 1, 0}},
                                                      {{3, 9, 50}, {1, 0, 2}}}};

template <typename Real>
class Example {
 public:
  Example(const Geometry& geometry, bool is_vtrace) {
    const auto& sizes = geometry.sizes;
    const int64_t count = sizes[0] * sizes[1] * sizes[2];
    std::minstd_rand random(count);
    std::uniform_real_distribution<Real> uniform(-1, 1);
    Tensors tensors{};
    for (int role = 0; role < kRoles; ++role) {
      TensorView& view = views_[role];
      view.rank = 3;
      int64_t stride = 1;
      for (const int dim : role < kAdvantage ? geometry.order : std::array{2, 1, 0}) {
        view.sizes[dim] = sizes[dim];
        view.strides[dim] = std::exchange(stride, stride * sizes[dim]);
      }
      floats_[role].resize(count);
      std::ranges::generate(floats_[role], [&] { return uniform(random); });
      view.data = floats_[role].data();
      tensors[role] = &view;
    }
    for (int64_t i = 0; i < count; ++i) {
      done_.push_back(random() % 40 == 0);
      terminated_.push_back(done_[i] != 0 && random() % 2 == 0);
      if (terminated_[i] != 0) floats_[kNextValue][i] = std::numeric_limits<Real>::quiet_NaN();
    }
    views_[kDone].data = done_.data();
    views_[kTerminated].data = terminated_.data();
    scan = lay_out(tensors, 1);
    scan.is_vtrace = is_vtrace;
    scan.gamma.value = kGamma;
    scan.lambda.value = kLambda;
    scan.rho_limit.value = kRhoLimit;
  }

  void check() const {
    for (int64_t batch = 0; batch < views_[0].sizes[0]; ++batch) {
      for (int64_t feature = 0; feature < views_[0].sizes[2]; ++feature) check(batch, feature);
    }
  }

  Scan scan{};

 private:
  static constexpr double kGamma = 0.875;
  static constexpr double kLambda = 0.75;
  static constexpr double kRhoLimit = 1.25;

  void check(int64_t batch, int64_t feature) const {
    // Terms are below 4, and the series that carries their errors sums to less than 3.
    const double tolerance = 4 * 4 * 3 * std::numeric_limits<Real>::epsilon();
    double excess = 0;
    double target = 0;
    for (int64_t step = scan.steps - 1; step >= 0; --step) {
      const auto index = [&](Role role) {
        const auto& strides = views_[role].strides;
        return batch * strides[0] + step * strides[1] + feature * strides[2];
      };
      const auto at = [&](Role role) -> double { return floats_[role][index(role)]; };
      const auto error = [&](double next) {
        return at(kReward) + (terminated_[index(kTerminated)] != 0 ? 0 : kGamma * next) -
               at(kValue);
      };
      const bool done = done_[index(kDone)] != 0 || step == scan.steps - 1;
      const double ratio = std::exp(at(kLogPi) - at(kLogMu));
      const double rho = scan.is_vtrace ? std::min(ratio, kRhoLimit) : 1;
      const double trace = scan.is_vtrace ? std::min(ratio, kLambda) : kLambda;
      excess = rho * error(at(kNextValue)) + (done ? 0 : kGamma * trace * excess);
      ASSERT_NEAR(at(kAdvantage),
                  scan.is_vtrace ? rho * error(done ? at(kNextValue) : target) : excess, tolerance);
      target = at(kValue) + excess;
      ASSERT_NEAR(at(kTarget), target, tolerance);
    }
  }

  std::array<TensorView, kRoles> views_;
  std::array<std::vector<Real>, kRoles> floats_;
  std::vector<uint8_t> done_;
  std::vector<uint8_t> terminated_;
};

// `run` takes a scan whose tensors are of type Real.
template <typename Real, typename Run>
void check_every_geometry(const Run& run) {
  for (const Geometry& geometry : kGeometries) {
    for (const bool is_vtrace : {false, true}) {
      const Example<Real> example(geometry, is_vtrace);
      run(example.scan);
      example.check();
    }
  }
}

}  // namespace keel::rnn::advantages
