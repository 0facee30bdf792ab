// What the host tells the loop for narrow layers.
#pragma once

#include "rnn/cuda/arguments.h"

namespace keel::rnn::cuda::narrow {

inline constexpr int kMostUnits = 64;

// A thread holds this many terms of each gate of one unit, so one or two threads share a unit.
inline constexpr int kTerms = 32;

constexpr int splits_for(int units) { return (units + kTerms - 1) / kTerms; }

// Of one team.
constexpr int threads_for(int units) { return kTerms * splits_for(units) * splits_for(units); }

template <class PassTensors>
struct Arguments : PassTensors {
  const void* weights;
  float* bias_sums;  // [thread block][team][slot][hidden], if wanted.
};

}  // namespace keel::rnn::cuda::narrow
