// The gradients of captured tensors.
//
// A rendered program has a type for each load that is trained, with
//   float slope(pair, float score)   the modified score's derivative by the loaded value
//   Sum* element(site)               where that value's gradient lies
// Where many pairs load the same element, as under a relative bias, atomic additions would queue on
// it. So a warp first sums along the axis that names the element, and adds to a table with an entry
// for each batch, head and index. A small kernel then adds the table's entries to their elements.
// A Sum is a float, or in a deterministic pass an ExactSum.
//
// For a RowLoad, `slope` is the derivative by the sum over the row, and there are
//   float element_slope(pair, float score, int i)   the sum's derivative by element i
//   Sum* element(pair, int i)
// A warp sums its terms for one element at a time, and adds them straight to the gradient.
#pragma once

#include "attention/cuda/kernels/program.cuh"
#include "device/memory.cuh"

namespace keel::attention::cuda {

KEEL_DEVICE void add_atomically(float* to, float term) {
  if (term != 0) add_without_waiting(to, term);
}

KEEL_DEVICE void add_atomically(ExactSum* to, float term) {
  if (term == 0) return;
  if (fabsf(term) < kInfinity) {
    const auto [digit, low, high] = ExactSum::share_of(__float_as_uint(term));
    add_without_waiting(&to->digits[digit], low);
    add_without_waiting(&to->digits[digit + 1], high);
  } else {
    add_without_waiting(&to->non_finite, term);
  }
}

// Two rows down and two columns on, nine lanes further, the distance is the same. Only the first
// lane of such a chain gets its sum.
KEEL_DEVICE float sum_along_diagonal(float value) {
  const int row = lane_index() / 4;
  const int column = lane_index() % 4;
#pragma unroll
  for (int step = 1; step <= 2; ++step) {
    const float further = __shfl_down_sync(kAllLanes, value, 9 * step);
    value += column + step < 4 && row + 2 * step < 8 ? further : 0;
  }
  return column == 0 || row < 2 ? value : 0;
}

// Sums `term(i)` over the warp's pairs that share a key, or a query, or for kMany over none. One
// lane then calls `add(i, sum)`, where pair `i` is among those.
template <Axis kAxis, int kPairs, class Term, class Add>
KEEL_DEVICE void sum_along(Term term, Add add) {
  if constexpr (kAxis == Axis::kKey) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float sum = 0;
#pragma unroll
      for (int i = 2 * row; i < kPairs; i += 4) sum += term(i) + term(i + 1);
      sum = sum_lanes<4>(sum);
      if (lane_index() % 4 == 0) add(2 * row, sum);
    }
  } else if constexpr (kAxis == Axis::kQuery) {
#pragma unroll
    for (int i = 0; i < kPairs; i += i % 2 == 0 ? 1 : 3) {
      const float sum = sum_lanes<kWarpSize, 4>(term(i) + term(i + 2));
      if (lane_index() < 4) add(i, sum);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) add(i, term(i));
  }
}

template <class Load, class Pair, int kColumns>
KEEL_DEVICE void add_load_gradient(const Pair& corner, const Accumulator<kColumns>& scores,
                                   float scale, const Accumulator<kColumns>& gradients) {
  constexpr int kPairs = Accumulator<kColumns>::kSize;
  const auto pair = [&](int i) {
    return corner.moved(scores.column_offset(i), scores.row_offset(i));
  };
  // A pair that is not kept has no gradient, whatever its slope.
  const auto term = [&](int i) {
    return gradients[i] == 0 ? 0 : gradients[i] * Load::slope(pair(i), scores[i] * scale);
  };
  if constexpr (requires { Load::kElements; }) {
    float terms[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) terms[i] = term(i);
#pragma unroll 1
    for (int element = 0; element < Load::kElements; ++element) {
      sum_along<Load::kRowAxis, kPairs>(
          [&](int i) {
            const float slope = Load::element_slope(pair(i), scores[i] * scale, element);
            return terms[i] == 0 ? 0 : terms[i] * slope;
          },
          [&](int i, float sum) { add_atomically(Load::element(pair(i), element), sum); });
    }
  } else if constexpr (Load::kAxis == Axis::kMany) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) add_atomically(Load::element(pair(i)), term(i));
  } else {
    auto* sums = Load::values(corner.program, corner.batch, corner.head) +
                 Load::origin(corner.program, corner.batch);
    if constexpr (Load::kAxis != Axis::kDistance) {
      sum_along<Load::kAxis, kPairs>(term, [&](int i, float sum) {
        add_atomically(sums + (Load::kAxis == Axis::kKey ? pair(i).key : pair(i).query), sum);
      });
    } else {
      // The lower row's elements share their diagonals with the upper row's 8 columns before.
      sums += corner.distance;
#pragma unroll
      for (int step = -2; step < kColumns / 4; ++step) {
        const int upper = (step >> 1) * 4 + (step & 1);
        const int lower = upper + 6;
        const float sum = (upper >= 0 ? term(upper) : 0) + (lower < scores.kSize ? term(lower) : 0);
        add_atomically(sums + (step >> 1) * 8 + (step & 1), sum_along_diagonal(sum));
      }
    }
  }
}

// A pair past a sequence's end may name another sequence's element. Its weight of zero does not
// stop a NaN, so the caller must then clear its gradient.
template <class Program>
inline constexpr bool kTrainsPacked =
    Program::kPacked && !kSame<typename Program::TrainedLoads, TableList<>>;

// Rows are keys and columns are queries, from the pair `corner` on. `scores` times `scale` are the
// unmodified scores, and `gradients` are those of the modified ones, zero where no pair is kept.
template <class... Loads, class Pair, int kColumns>
KEEL_DEVICE void add_capture_gradients(TableList<Loads...>, const Pair& corner,
                                       const Accumulator<kColumns>& scores, float scale,
                                       const Accumulator<kColumns>& gradients) {
  (add_load_gradient<Loads>(corner, scores, scale, gradients), ...);
}

template <class Load>
KEEL_DEVICE void scatter_sums(const ProgramArguments& program) {
  if constexpr (Load::kAxis != Axis::kMany) {
    for_each_granule<Load>(program, [&](int batch, int head, int granule) {
#pragma unroll 1
      for (int i = lane_index(); i < kGranule; i += kWarpSize) {
        const int entry = granule * kGranule + i;
        add_atomically(Load::element(Load::site(program, batch, head, entry)),
                       static_cast<float>(Load::values(program, batch, head)[entry]));
      }
    });
  }
}

template <class... Loads>
KEEL_DEVICE void scatter_capture_gradients(const ProgramArguments& program, TableList<Loads...>) {
  (scatter_sums<Loads>(program), ...);
}

}  // namespace keel::attention::cuda
