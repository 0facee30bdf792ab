// Compiles the files of vector/ for each instruction set, and picks one set at run time.
#include "attention/cpu/kernels.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "attention/cpu/vector/dequantize-inl.h"
#include "attention/cpu/vector/elementwise-inl.h"
#include "attention/cpu/vector/multiply-inl.h"
#include "attention/cpu/vector/softmax-inl.h"
#include "base/cpu/rows-inl.h"

namespace keel::attention::cpu::HWY_NAMESPACE {

constexpr const char* target_name() {
  if (HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128) return "scalar";
  if (HWY_ARCH_ARM) return "neon";
  if (!HWY_ARCH_X86) return "vector";
  if (HWY_TARGET <= HWY_AVX3) return "avx512";
  return HWY_TARGET == HWY_AVX2 ? "avx2" : "sse";
}

const Kernels* kernel_table() {
  static constexpr Kernels kTable{
      .name = target_name(),
      .multiply = multiply<float>,
      .multiply_in_runs = multiply_in_runs<float, kRunDepth>,
      .mask_scores = mask_scores,
      .advance_softmax = advance_softmax,
      .recompute_softmax = recompute_softmax,
      .normalise = normalise,
      .differentiate_softmax = differentiate_softmax,
      .dot_columns = dot_columns,
      .count_true = count_true,
      .read_rows = read_rows,
      .dequantize_rows = dequantize_rows,
      .write_rows = write_rows,
      .transpose = transpose<float>,
      .find_elementwise = find_elementwise,
  };
  return &kTable;
}

}  // namespace keel::attention::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace keel::attention::cpu {

HWY_EXPORT(kernel_table);

const Kernels& best_kernels() { return *HWY_DYNAMIC_DISPATCH(kernel_table)(); }

}  // namespace keel::attention::cpu
#endif
