// Lists of blocks, as the CPU and the GPU read them. NVRTC compiles this too, so it uses no
// standard header.
#pragma once

#include "device/fault.h"

namespace keel::attention {

struct Integers {
  const void* data;
  bool is_wide;

  constexpr long long operator[](long long index) const {
    return is_wide ? static_cast<const long long*>(data)[index]
                   : static_cast<const int*>(data)[index];
  }
};

struct ListArguments {
  Integers counts;
  Integers columns;
  long long width;  // Entries for each row. It is 0 for a list that is absent.
  unsigned char state;
};

struct BlockListArguments {
  ListArguments partial;
  ListArguments full;
  unsigned char* states;
  long long rows;
  long long columns;
  device::FaultLog faults{};

  // Gives the list's state to the blocks of entries `first`, `first + step`, ... of one row, and
  // calls `report(kind, value, size)` for what is wrong with them.
  constexpr void mark(const ListArguments& list, long long row, int first, int step,
                      auto report) const {
    const long long count = list.width == 0 ? 0 : list.counts[row];
    if (count < 0 || count > list.width) {
      return report(device::FaultKind::kBlockCount, count, list.width + 1);
    }
    // As in torch, -1 and the column after the last stand for no block, and the lengths may crop a
    // mask.
    const long long end = (columns > list.width ? columns : list.width) + 1;
    for (long long entry = first; entry < count; entry += step) {
      const long long column = list.columns[row * list.width + entry];
      if (column < -1 || column >= end) report(device::FaultKind::kBlockColumn, column, end);
      if (column >= 0 && column < columns) states[row * columns + column] = list.state;
    }
  }
};

}  // namespace keel::attention
