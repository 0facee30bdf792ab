// The recurrent weights as both Hopper loops read them.
#pragma once

#include <compare>
#include <cstdint>

#include "jit/compile.h"
#include "rnn/cuda/call.h"
#include "rnn/cuda/cost.h"
#include "rnn/sm90/arguments.h"

namespace keel::rnn::sm90 {

struct PackVariant {
  cuda::Pass pass = cuda::Pass::kForward;
  DType dtype = DType::kFloat32;
  bool aligned = true;

  auto operator<=>(const PackVariant&) const = default;
};

jit::Source pack_source(const PackVariant& variant, const runtime::DeviceInfo& device);

int64_t packed_bytes(const Packing& packing, const Problem& problem, cuda::Pass pass);
void pack_weights(const Packing& packing, const cuda::Call& call, cuda::Pass pass, char* panels);

}  // namespace keel::rnn::sm90
