// One pass over time on the GPU: its scratch memory, its packed weights and its launch.
#pragma once

#include "rnn/cuda/call.h"
#include "rnn/sm80/plan.h"

namespace keel::rnn::sm80 {

class TimeLoop {
 public:
  // The batch is not empty.
  explicit TimeLoop(const cuda::Call& call);

  void run(const cuda::ForwardTensors& tensors);
  void run(const cuda::BackwardTensors& tensors, void* input_bias_gradient,
           void* hidden_bias_gradient);

 private:
  // Plans, and packs the weights. Returns where the biases' gradients are summed.
  template <class PassTensors>
  float* prepare(Pass pass, LoopArguments<PassTensors>& arguments);
  void launch(const void* arguments) const;

  const Layer& layer_;
  Problem problem_;
  runtime::CallStream stream_;
  Plan plan_;
};

}  // namespace keel::rnn::sm80
