// One pass over time on the GPU: its scratch memory, its packed weights and its launch.
#pragma once

#include <cstddef>

#include "keel/rnn.h"
#include "rnn/sm80/plan.h"
#include "runtime/call_stream.h"

namespace keel::rnn::sm80 {

class TimeLoop {
 public:
  // The batch is not empty.
  TimeLoop(const Layer& layer, const runtime::CallStream& stream);

  // The arguments come with the caller's tensors, and get the loop's own here.
  void run(ForwardArguments arguments);
  void run(BackwardArguments arguments, void* input_bias_gradient, void* hidden_bias_gradient);

 private:
  size_t access_bytes() const;
  // Plans, and packs the weights. Returns where the biases' gradients are summed.
  float* prepare(Pass pass, LoopArguments& arguments, bool aligned);
  void launch(const void* arguments) const;

  const Layer& layer_;
  Problem problem_;
  runtime::CallStream stream_;
  Plan plan_;
};

}  // namespace keel::rnn::sm80
