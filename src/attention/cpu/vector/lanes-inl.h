// The vector types of the instruction set being compiled.
#if defined(KEEL_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_CPU_LANES_INL_H
#undef KEEL_CPU_LANES_INL_H
#else
#define KEEL_CPU_LANES_INL_H
#endif

#include "attention/cpu/tile.h"
#include "base/cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
