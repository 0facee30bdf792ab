// Lists of blocks, as the CPU and the GPU read them. NVRTC compiles this too, so it uses no
// standard header.
#pragma once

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

  // Gives the list's state to the blocks of entries `first`, `first + step`, ... of one row.
  constexpr void mark(const ListArguments& list, long long row, int first, int step) const {
    const long long count = list.width == 0 ? 0 : list.counts[row];
    for (long long entry = first; entry < count && entry < list.width; entry += step) {
      const long long column = list.columns[row * list.width + entry];
      if (column >= 0 && column < columns) states[row * columns + column] = list.state;
    }
  }
};

}  // namespace keel::attention
