// A strip's turn in a launch of its own, which leaves what it carries in memory for the next.
#pragma once

#include "rnn/cuda/kernels/backward.cuh"
#include "rnn/cuda/kernels/forward.cuh"

namespace keel::rnn::cuda {

// `Pass` is a Forward or a Backward.
template <class Pass>
class StripTurn {
 public:
  using Place = Pass::Place;
  using Wide = Pass::Wide;

  // Starts the loads.
  KEEL_DEVICE StripTurn(const Pass::PassTensors& tensors, const Turn& turn, const Place& strip)
      : number_(turn.number),
        memory_(kIsPlain<typename Pass::Cell> || strip.sequence() == kNoRow
                    ? nullptr
                    : reinterpret_cast<Wide*>(
                          static_cast<Place::Real*>(turn.carried) +
                          i64{strip.sequence()} * ceil_div(tensors.hidden, 4) * 4 + strip.unit())),
        carried_(memory_ != nullptr ? *memory_ : Wide{}),
        inputs_(Pass::gather(tensors, strip, turn.number)),
        pass_(tensors, strip) {}

  template <class Publish>
  KEEL_DEVICE void take(const Wide (&products)[Pass::kProducts], Publish publish) {
    pass_.carried = carried_;
    if (number_ >= 0) {
      pass_.advance(number_, inputs_, products, publish);
    } else if constexpr (Pass::kIsForward) {
      pass_.start(publish);
    } else {
      pass_.finish(products[0]);
    }
    if (memory_ != nullptr) *memory_ = pass_.carried;
  }

 private:
  int number_;
  Wide* memory_;
  Wide carried_;
  Pass::Inputs inputs_;
  Pass pass_;
};

}  // namespace keel::rnn::cuda
