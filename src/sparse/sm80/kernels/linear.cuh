// output^T = weight input^T. The weight must be the left operand, since only that can be sparse, so
// rows of the accumulators are features and their columns are tokens.
//
// A block makes one tile. All its threads fill a ring of stages with cp.async, and all its warps
// multiply. One barrier for each stage shows every thread's copies to the others, and frees the
// stage before it. With few tokens the warps split the columns, so that small tiles keep enough
// bytes in flight and no sum leaves its block.
#pragma once

#include "device/grid.cuh"
#include "sparse/sm80/kernels/epilogue.cuh"
#include "sparse/sm80/kernels/product.cuh"
#include "sparse/sm80/kernels/stage.cuh"

namespace keel::sparse::sm80 {

template <class Weight, class Input, Method kMethod, Tiling kTiling>
struct Linear {
  using Own = Share<kTiling>;
  using Buffer = Stage<kTiling, kMethod>;
  using Multiplier = Product<Weight, Input, kMethod>;
  using Writer = Epilogue<kTiling>;

  // The largest shares have no registers for the operands of a second span.
  static constexpr int kSpansAtOnce = Own::kRows * Own::kColumns > 16 ? 1 : kSpansPerStep;

  struct Shared {
    union {
      Buffer stages[kTiling.stages];
      typename Writer::Partials partials;
    };
    typename Writer::TokenScales token_scales;
  };
  static_assert(sizeof(Shared) == kTiling.shared_bytes(kMethod));

  KEEL_DEVICE static void multiply(typename Own::Sums& sums, const Buffer& stage, const Own& share,
                                   u32 span) {
    Multiplier rows[Own::kRows];
#pragma unroll
    for (int row = 0; row < Own::kRows; ++row) {
      rows[row].load_weights(stage, share.first_feature + row * 16, span);
    }
#pragma unroll
    for (int part = 0; part < Multiplier::kParts; ++part) {
#pragma unroll
      for (int column = 0; column < Own::kColumns; ++column) {
        const uint4 input =
            Multiplier::load_input(stage, share.first_token + column * 8, span, part);
#pragma unroll
        for (int row = 0; row < Own::kRows; ++row) rows[row].add_to(sums[row][column], input, part);
      }
    }
  }

  KEEL_DEVICE static void run(const LinearArguments& arguments) {
    auto& shared = shared_storage<Shared>();
    const Own share = Own::of_this_warp();
    admit_next_kernel();
    await_previous_kernel();
    const Tiles tiles(arguments);
    if (blockIdx.x >= tiles.count()) return;
    const Corner corner = tiles.corner(blockIdx.x, kTiling.tokens(), kTiling.features());

    constexpr int kAhead = kTiling.stages - 1;
    Writer::start_token_scales(arguments, corner, shared.token_scales);
    StageLoader<kTiling, kMethod> loader(arguments, corner);
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) loader.start_next(shared.stages[i]);
    const Writer writer(arguments, corner);

    typename Own::Sums sums = {};
    int current = 0;
    int spare = kAhead;
#pragma unroll 1
    for (int column = 0; column < arguments.columns; column += Buffer::kColumns) {
      await_copies<kAhead - 1>();
      __syncthreads();
      loader.start_next(shared.stages[spare]);
#pragma unroll kSpansAtOnce
      for (int span = 0; span < kSpansPerStep; ++span) {
        multiply(sums, shared.stages[current], share, share.split * kSpansPerStep + span);
      }
      spare = current;
      current = current == kAhead ? 0 : current + 1;
    }

    await_copies<0>();
    writer.store(sums, Multiplier::kUnit, share, shared.partials, shared.token_scales);
  }
};

}  // namespace keel::sparse::sm80
