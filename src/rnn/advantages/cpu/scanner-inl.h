// Scans a group of sequences a tile at a time. Each operand's tile is copied to [step, lane] order.
#if defined(KEEL_ADVANTAGES_SCANNER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_ADVANTAGES_SCANNER_INL_H
#undef KEEL_ADVANTAGES_SCANNER_INL_H
#else
#define KEEL_ADVANTAGES_SCANNER_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "base/cpu/rows-inl.h"
#include "base/dtype.h"
#include "rnn/advantages/layout.h"
#include "rnn/cpu/vector/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::rnn::advantages::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

inline constexpr int64_t kMostLanes = 256;
inline constexpr int64_t kArea = 8 * kMostLanes;

// From a float64 or a bool tensor.
template <typename Stored, typename Real>
void widen(const TensorRows source, MatrixOf<Real> target) {
  for (int64_t row = 0; row < source.rows; ++row) {
    const Stored* from = static_cast<const Stored*>(source.data) + row * source.row_stride;
    int64_t column = 0;
    if constexpr (std::is_same_v<Real, float>) {
      for (; source.column_stride == 1 && column + kLanes <= source.columns; column += kLanes) {
        store(load_bytes(kFloats, from + column), target.row(row) + column);
      }
    }
    for (; column < source.columns; ++column) {
      target.row(row)[column] = from[column * source.column_stride];
    }
  }
}

template <typename Real>
void read_any(const TensorRows& source, MatrixOf<Real> target) {
  if (source.dtype == DType::kBool) return widen<uint8_t>(source, target);
  if constexpr (std::is_same_v<Real, float>) {
    read_rows(source, 1, target);
  } else {
    widen<double>(source, target);
  }
}

inline void write_any(MatrixOf<float> source, const TensorRows& target) {
  write_rows(source, 1, target);
}

inline void write_any(MatrixOf<double> source, const TensorRows& target) {
  for (int64_t row = 0; row < target.rows; ++row) {
    double* to = static_cast<double*>(target.data) + row * target.row_stride;
    for (int64_t column = 0; column < target.columns; ++column) {
      to[column * target.column_stride] = source.row(row)[column];
    }
  }
}

template <typename Real>
class Scanner {
 public:
  // `tile_lanes` is a multiple of kMaxLanes, up to kMostLanes.
  Scanner(const Scan& scan, DType dtype, int64_t tile_lanes)
      : scan_(scan), dtype_(dtype), tile_lanes_(tile_lanes), tile_steps_(kArea / tile_lanes) {}

  HWY_NOINLINE void run(int64_t outer, int64_t first_lane) {
    outer_ = outer;
    first_lane_ = first_lane;
    lanes_ = std::min<int64_t>(tile_lanes_, scan_.lanes - first_lane);
    for (int64_t end = scan_.steps; end > 0; end = first_step_) {
      first_step_ = (end - 1) / tile_steps_ * tile_steps_;
      steps_ = end - first_step_;
      for (const Role role : {kValue, kNextValue, kReward, kDone, kTerminated}) read(role);
      if (end == scan_.steps) std::fill_n(tile(kDone).row(steps_ - 1), tile_lanes_, 1);
      if (scan_.is_vtrace) {
        read(kLogPi);
        read(kLogMu);
        scan_tile<true>();
      } else {
        scan_tile<false>();
      }
      write(kAdvantage);
      write(kTarget);
    }
  }

 private:
  using Vector = VectorOf<Real>;
  static constexpr auto& kTag = kTagOf<Real>;

  MatrixOf<Real> tile(Role role) { return {tiles_[role].data(), tile_lanes_}; }
  MatrixOf<Real> by_lane() { return {by_lane_.data(), tile_steps_}; }

  // The operand's part in the current tile. Its rows are lanes if it runs along time, else steps.
  TensorRows rows_of(Role role) const {
    const Operand& operand = scan_.operands[role];
    const DType dtype = role == kDone || role == kTerminated ? DType::kBool : dtype_;
    const int64_t offset = scan_.outer_offset(role, outer_) + first_lane_ * operand.lane_stride +
                           first_step_ * operand.step_stride;
    void* data = static_cast<std::byte*>(operand.data) + offset * size_of(dtype);
    if (runs_along_time(scan_, role)) {
      return {data, dtype, lanes_, steps_, operand.lane_stride, operand.step_stride};
    }
    return {data, dtype, steps_, lanes_, operand.step_stride, operand.lane_stride};
  }

  HWY_NOINLINE void read(Role role) {
    if (!runs_along_time(scan_, role)) return read_any(rows_of(role), tile(role));
    read_any(rows_of(role), by_lane());
    transpose(by_lane(), lanes_, steps_, tile(role));
  }

  HWY_NOINLINE void write(Role role) {
    if (!runs_along_time(scan_, role)) return write_any(tile(role), rows_of(role));
    transpose(tile(role), steps_, lanes_, by_lane());
    write_any(by_lane(), rows_of(role));
  }

  // Keeps a NaN.
  static HWY_INLINE Vector at_most(Vector x, Vector limit) {
    return hn::IfThenElse(hn::Gt(x, limit), limit, x);
  }

  // A weight of zero drops even a NaN.
  static HWY_INLINE Vector plus_weighted(Vector sum, Vector weight, Vector term) {
    return hn::IfThenElse(hn::Eq(weight, hn::Zero(kTag)), sum, hn::MulAdd(weight, term, sum));
  }

  template <bool kIsVtrace>
  void scan_tile() {
    const Vector gamma = hn::Set(kTag, scan_.gamma.value);
    const Vector gamma_lambda = hn::Set(kTag, scan_.gamma.value * scan_.lambda.value);
    const Vector c_limit = hn::Set(kTag, scan_.lambda.value);
    const Vector rho_limit = hn::Set(kTag, scan_.rho_limit.value);
    const int64_t lanes = lanes_;
    for (int64_t step = steps_ - 1; step >= 0; --step) {
      for (int64_t lane = 0; lane < lanes; lane += kLanesOf<Real>) {
        const auto at = [&](Role role) HWY_ATTR { return tile(role).row(step) + lane; };
        const auto bootstraps = hn::Eq(load(at(kTerminated)), hn::Zero(kTag));
        const auto goes_on = hn::And(bootstraps, hn::Eq(load(at(kDone)), hn::Zero(kTag)));
        const Vector discount = hn::IfThenElseZero(bootstraps, gamma);
        const Vector value = load(at(kValue));
        const Vector gain = hn::Sub(load(at(kReward)), value);
        Vector error = plus_weighted(gain, discount, load(at(kNextValue)));
        Vector decay = gamma_lambda;
        if constexpr (kIsVtrace) {
          const Vector ratio =
              rnn::cpu::HWY_NAMESPACE::exp<Real>(hn::Sub(load(at(kLogPi)), load(at(kLogMu))));
          const Vector rho = at_most(ratio, rho_limit);
          error = hn::Mul(rho, error);
          decay = hn::Mul(gamma, at_most(ratio, c_limit));
          const Vector advantage =
              plus_weighted(hn::Mul(rho, gain), hn::Mul(rho, discount), load(&target_[lane]));
          store(hn::IfThenElse(goes_on, advantage, error), at(kAdvantage));
        }
        const Vector excess =
            plus_weighted(error, hn::IfThenElseZero(goes_on, decay), load(&excess_[lane]));
        store(excess, &excess_[lane]);
        store(hn::Add(value, excess), at(kTarget));
        if constexpr (kIsVtrace) {
          store(hn::Add(value, excess), &target_[lane]);
        } else {
          store(excess, at(kAdvantage));
        }
      }
    }
  }

  using Area = std::array<Real, kArea>;
  alignas(64) std::array<Area, kRoles> tiles_{};
  Area by_lane_{};
  std::array<Real, kMostLanes> excess_{};  // Both of the step after.
  std::array<Real, kMostLanes> target_{};

  const Scan& scan_;
  DType dtype_;
  int64_t tile_lanes_;
  int64_t tile_steps_;
  int64_t outer_ = 0;
  int64_t first_lane_ = 0;
  int64_t lanes_ = 0;
  int64_t first_step_ = 0;
  int64_t steps_ = 0;
};

}  // namespace keel::rnn::advantages::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
