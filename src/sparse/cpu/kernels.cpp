// Compiles the files of vector/ for each instruction set, and picks one set at run time.
#include "sparse/cpu/kernels.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "sparse/cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "base/cpu/rows-inl.h"
#include "sparse/cpu/vector/few_tokens-inl.h"
#include "sparse/cpu/vector/many_tokens-inl.h"
#include "sparse/cpu/vector/quantize-inl.h"

namespace keel::sparse::cpu::HWY_NAMESPACE {

const Kernels* kernel_table() {
  static constexpr Kernels kTable{
      .quantize_row = quantize_row,
      .read_rows = read_rows,
      .write_rows = write_rows,
      .multiply_few = multiply_few,
      .multiply_many = multiply_many,
  };
  return &kTable;
}

}  // namespace keel::sparse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace keel::sparse::cpu {

HWY_EXPORT(kernel_table);

const Kernels& best_kernels() { return *HWY_DYNAMIC_DISPATCH(kernel_table)(); }

}  // namespace keel::sparse::cpu
#endif
