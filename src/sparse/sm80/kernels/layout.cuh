// Where things lie in a warp's registers. The host can run this too.
//
// ldmatrix gives a lane four bytes of values, which are two neighbouring groups. A float16 product
// wants groups t and 4 + t in lane t instead. The order of a sum's terms is free, so it takes the
// eight groups of a run as 0, 2, 4, 6, 1, 3, 5, 7, and the positions and the input follow suit.
#pragma once

#include "device/byte_tile.cuh"
#include "device/float8.cuh"

namespace keel::sparse::sm80 {

using namespace device;

// From the positions of a run in two rows: the nibbles of the even or the odd groups of each.
KEEL_DEVICE u32 alternate_nibbles(u32 upper_row, u32 lower_row, u32 odd) {
  const u32 firsts = __byte_perm(upper_row, lower_row, 0x6420);
  const u32 seconds = __byte_perm(upper_row, lower_row, 0x7531);
  return select_bits<0x0f0f0f0f>(firsts >> 4 * odd, seconds << 4 * (1 - odd));
}

// From what ldmatrix gave a lane of a run of values, in two rows.
template <class Weight>
KEEL_DEVICE uint4 widen_values(u32 upper_row, u32 lower_row) {
  const WidePairs upper = Weight::widen(upper_row);
  const WidePairs lower = Weight::widen(lower_row);
  return {upper.low, lower.low, upper.high, lower.high};
}

// Lane t of a quad wants half t % 2 of some groups of a run of input: the two from 2 (t / 2) on,
// which are `early`, and the two that lie four further.
template <class Input>
KEEL_DEVICE uint4 widen_input(uint2 early, uint2 late, u32 half) {
  const u32 halves = half == 0 ? 0x5410 : 0x7632;
  const WidePairs first = Input::widen(__byte_perm(early.x, early.y, halves));
  const WidePairs second = Input::widen(__byte_perm(late.x, late.y, halves));
  return {first.low, second.low, first.high, second.high};
}

}  // namespace keel::sparse::sm80
