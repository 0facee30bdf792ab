// wgmma on two panels in shared memory, in TF32 or in 16 bits.
#pragma once

#include "device/wgmma.cuh"

namespace keel::rnn::sm90 {

using namespace device;

// clang-format off
#define KEEL_PANEL_WGMMA_TYPED(n, Type, types, operands)                                  \
  if constexpr (kColumns == (n) && kSame<Element, Type>)                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types KEEL_ACCUMULATOR_NAMES(n)   \
                 operands ";" : KEEL_ACCUMULATOR(n) : "l"(left), "l"(right))
#define KEEL_PANEL_WGMMA(n, operands)                                                     \
  KEEL_PANEL_WGMMA_TYPED(n, float, "k8.f32.tf32.tf32", operands ", 1, 1, 1");             \
  KEEL_PANEL_WGMMA_TYPED(n, BFloat16, "k16.f32.bf16.bf16", operands ", 1, 1, 1, 0, 0");   \
  KEEL_PANEL_WGMMA_TYPED(n, Float16, "k16.f32.f16.f16", operands ", 1, 1, 1, 0, 0")

// Adds the product of 32 bytes of terms.
template <class Element, int kColumns>
KEEL_DEVICE void add_terms(Accumulator<kColumns>& d, u64 left, u64 right) {
  static_assert(kColumns <= 256 && kColumns % (kColumns <= 128 ? 16 : 32) == 0);
  KEEL_PANEL_WGMMA(16, "%8, %9");
  KEEL_PANEL_WGMMA(32, "%16, %17");
  KEEL_PANEL_WGMMA(48, "%24, %25");
  KEEL_PANEL_WGMMA(64, "%32, %33");
  KEEL_PANEL_WGMMA(80, "%40, %41");
  KEEL_PANEL_WGMMA(96, "%48, %49");
  KEEL_PANEL_WGMMA(112, "%56, %57");
  KEEL_PANEL_WGMMA(128, "%64, %65");
  KEEL_PANEL_WGMMA(160, "%80, %81");
  KEEL_PANEL_WGMMA(192, "%96, %97");
  KEEL_PANEL_WGMMA(224, "%112, %113");
  KEEL_PANEL_WGMMA(256, "%128, %129");
}
#undef KEEL_PANEL_WGMMA
#undef KEEL_PANEL_WGMMA_TYPED
// clang-format on

// Each of `sums` takes 64 lines of `left`, from `first_line` on. A step is 32 bytes of a line in
// either format, so the 16-bit tiles' descriptors serve for both.
template <class Element, int kColumns, int kCount, class Left>
KEEL_DEVICE void start_adding_panels(Accumulator<kColumns> (&sums)[kCount], const Left& left,
                                     int first_line,
                                     const SharedTile<kColumns, kPanelColumns>& right) {
#pragma unroll
  for (auto& each : sums) detail::pin(each);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    const auto lines = rows_of(left, first_line + i % kCount * kWarpgroupRows);
    add_terms<Element>(sums[i % kCount], lines.descriptor(i / kCount),
                       rows_of(right).descriptor(i / kCount));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Four elements as the tensor cores take them.
template <class Element>
KEEL_DEVICE void write_terms(char* to, const float (&values)[4]) {
  if constexpr (kSame<Element, float>) {
    *reinterpret_cast<uint4*>(to) = {round_to_tf32(values[0]), round_to_tf32(values[1]),
                                     round_to_tf32(values[2]), round_to_tf32(values[3])};
  } else {
    *reinterpret_cast<uint2*>(to) = {Element::pack(values[0], values[1]),
                                     Element::pack(values[2], values[3])};
  }
}

}  // namespace keel::rnn::sm90
