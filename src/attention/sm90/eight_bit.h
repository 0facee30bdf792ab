// What the host adds to a forward pass on Hopper's 8-bit tensor cores.
#pragma once

#include "attention/cuda/launcher.h"
#include "attention/sm90/eight_bit_arguments.h"
#include "attention/sm90/plan.h"
#include "jit/compile.h"
#include "runtime/device_info.h"

namespace keel::attention::sm90 {

// Whether the caller allows 8 bits, and the kernels take the call. Others run in 16 bits or more.
bool runs_in_8_bits(const Problem& problem);

// The keys and values of one call in 8 bits, in scratch memory.
class Codes {
 public:
  Codes(const Problem& problem, const Plan& plan, const Launcher& launcher,
        const runtime::CallStream& stream);

  // As from Launcher::bind_call, which also has to list the tiles of keys.
  const CallArguments& call() const { return call_; }

  // Each queues a kernel, and returns where the forward pass finds its codes.
  MappedPool quantize_keys(const TensorView& key) const;
  MappedPool quantize_values(const TensorView& value) const;

 private:
  MappedPool quantize(const runtime::Kernel& kernel, const TensorView& from, int width,
                      const StridedTensor& to) const;

  runtime::CallStream stream_;
  Variant variant_;
  int most_decoded_;
  WorkList tiles_{};
  CallArguments call_{};
  StridedTensor keys_{}, values_{};
};

// The kernels that make the codes, which are the same for every program.
jit::Source key_quantizing_source(const Variant& variant, const runtime::DeviceInfo& device);
jit::Source value_quantizing_source(const Variant& variant, const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm90
