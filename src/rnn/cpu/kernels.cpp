// Compiles the files of vector/ for each instruction set, and picks one set at run time.
#include "rnn/cpu/kernels.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rnn/cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "base/cpu/multiply-inl.h"
#include "base/cpu/rows-inl.h"
#include "rnn/cpu/vector/cells-inl.h"
#include "rnn/cpu/vector/sums-inl.h"

namespace keel::rnn::cpu::HWY_NAMESPACE {

// This many rows of a panel stay in the first cache while the left factor passes by.
constexpr int64_t kRunDepth = 128;

template <typename Real>
constexpr Kernels<Real> kTable{
    .panel_columns = std::max<int64_t>(kBlockVectors * kLanesOf<Real>, kMaxLanes),
    .multiply = multiply_in_runs<Real, kRunDepth>,
    .multiply_by_rows = multiply_by_rows<Real>,
    .add = add<Real>,
    .advance = advance<Real>,
    .differentiate = differentiate<Real>,
    .transpose = transpose<Real>,
    .read_rows = read_rows,
    .write_rows = write_rows,
};

const Kernels<float>* float_table() { return &kTable<float>; }
const Kernels<double>* double_table() { return &kTable<double>; }

}  // namespace keel::rnn::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace keel::rnn::cpu {

HWY_EXPORT(float_table);
HWY_EXPORT(double_table);

template <>
const Kernels<float>& best_kernels() {
  return *HWY_DYNAMIC_DISPATCH(float_table)();
}

template <>
const Kernels<double>& best_kernels() {
  return *HWY_DYNAMIC_DISPATCH(double_table)();
}

}  // namespace keel::rnn::cpu
#endif
