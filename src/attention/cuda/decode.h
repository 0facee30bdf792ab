// Attention for a few queries on a GPU.
#pragma once

#include <optional>
#include <string>

#include "attention/cuda/variant.h"
#include "attention/decode/problem.h"
#include "jit/compile.h"
#include "runtime/call_stream.h"
#include "runtime/launch.h"

namespace keel::attention::cuda {

struct DecodePlan {
  Variant variant;
  int64_t queries = 0;    // The most that a sequence has.
  int64_t row_tiles = 0;  // For each key head.
  int64_t splits = 0;
  runtime::LaunchShape launch;
};

std::optional<std::string> why_not_decode(const DecodeProblem& problem,
                                          const runtime::DeviceInfo& device);

// If not, a plain kernel does it, more slowly.
bool decodes_on_tensor_cores(const Problem& problem);

// Both need at least one query. The plan cannot depend on the lengths, which are on the device.
DecodePlan plan_decode(const DecodeProblem& problem, const runtime::DeviceInfo& device);
void decode(const DecodeProblem& problem, const Outputs& outputs, const Context& context);

// In a batch that mixes long chunks with single tokens, tiles would leave the tokens' long rows of
// keys to a few blocks each. So packed sequences of up to so many queries, if any, are decoded.
int most_decoded_queries(const Problem& problem);

// After the forward pass whose work was `list`.
void decode_short_sequences(const Problem& problem, const Outputs& outputs, const WorkList& list,
                            const SequenceArguments& sequences, const runtime::CallStream& stream);

jit::Source decode_source(const Program& program, const Variant& variant,
                          const runtime::DeviceInfo& device);

// The kernel that merges the splits.
jit::Source merge_source(DType dtype, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
