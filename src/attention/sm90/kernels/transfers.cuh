// How rows move between global memory and a block. Rows past a sequence's end arrive as zeros and
// are never written, so no other sequence's values reach a product.
#pragma once

#include "attention/cuda/kernels/dequantize.cuh"
#include "attention/cuda/kernels/strips.cuh"
#include "attention/sm90/kernels/work_tile.cuh"
#include "device/memory.cuh"

namespace keel::attention::sm90 {

template <bool kPacked>
KEEL_DEVICE auto index_in_map(const Rows& rows, int first_column = 0) {
  if constexpr (kPacked) {
    const int count = max(rows.count, 0);
    return RaggedIndex::of(rows.first + count, rows.head, count, first_column);
  } else {
    return RowIndex{rows.batch, rows.head, rows.first, first_column};
  }
}

// A producer warp's four ways to a tile of keys or of values. Each finds its rows when it is made,
// which is best done before the wait for a buffer. `start_loading` returns the bytes that `done`
// must expect.
template <class Program, ForwardTiling kTiling>
class ContiguousTile {
 public:
  KEEL_DEVICE ContiguousTile(const CallArguments& call, const WorkTile<Program::kPacked>& tile,
                             const MappedPool& from)
      : from_(from), rows_(tile.keys(call)) {}

  KEEL_DEVICE bool has_holes() const { return false; }

  KEEL_DEVICE u32 start_loading(auto& to, Barrier& done) const {
    in_one_lane([&] {
      load_tile<Program::kPeriod>(to, from_.map, index_in_map<Program::kPacked>(rows_), done);
    });
    return sizeof(to);
  }

 private:
  const MappedPool& from_;
  Rows rows_;
};

// Lane i looks up box i. A box without a page has no rows, and so arrives as zeros.
template <class Program, ForwardTiling kTiling>
class TileOfBoxes {
  static constexpr int kRows = kTiling.page_box_rows;
  static constexpr int kBoxes = kTiling.keys / kRows;

 public:
  KEEL_DEVICE TileOfBoxes(const CallArguments& call, const WorkTile<true>& tile,
                          const MappedPool& from)
      : from_(from), head_(tile.key_head(call)) {
    const Sequence sequence = tile.sequence(call.program);
    const int key = tile.corner.key + lane_index() % kBoxes * kRows;
    const Place place = place_of<Program>(call.program, sequence, min(key, sequence.keys - 1));
    const bool has_page = place.is_in(call.program.sequences.page_table);
    count_ = has_page ? clamp(sequence.keys - key, 0, kRows) : 0;
    end_ =
        count_ == 0 ? 0 : place.page.low * from.page_step + (place.slot + count_) * from.slot_step;
    has_holes_ = __any_sync(kAllLanes, !has_page) != 0;
  }

  KEEL_DEVICE bool has_holes() const { return has_holes_; }

  KEEL_DEVICE u32 start_loading(auto& to, Barrier& done) const {
    RaggedIndex boxes[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      boxes[box] = RaggedIndex::of(__shfl_sync(kAllLanes, end_, box), head_,
                                   __shfl_sync(kAllLanes, count_, box));
    }
    in_one_lane([&] {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        load_rows(to, box * kRows, from_.map, boxes[box], done);
    });
    return sizeof(to);
  }

 private:
  const MappedPool& from_;
  int head_;
  int count_;
  int end_;
  bool has_holes_;
};

// Lane i looks up keys i, i + 32 and so on. Eight lanes then copy a row of a panel, a line of the
// cache.
template <class Element, class Program, ForwardTiling kTiling>
class TileOfRows {
 protected:
  static constexpr int kRuns = kTiling.keys / kWarpSize;

 public:
  KEEL_DEVICE TileOfRows(const CallArguments& call, const WorkTile<true>& tile,
                         const MappedPool& from)
      : from_(from.matrices) {
    const Sequence sequence = tile.sequence(call.program);
    const int head = tile.key_head(call);
    bool has_pages = true;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = tile.corner.key + run * kWarpSize + lane_index();
      const Place place = place_of<Program>(call.program, sequence, min(key, sequence.keys - 1));
      const bool has_page = place.is_in(call.program.sequences.page_table);
      has_pages &= has_page;
      starts_[run] = has_page & (key < sequence.keys)
                         ? u64(row_of<Element>(from_.tensor, place.page.low, head, place.slot))
                         : 0;
    }
    has_holes_ = __any_sync(kAllLanes, !has_pages) != 0;
  }

  KEEL_DEVICE bool has_holes() const { return has_holes_; }

  KEEL_DEVICE u32 start_loading(auto& to, Barrier& done) const {
    constexpr int kLanesPerRow = kPanelColumns / kChunkColumns;
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
    const int own_row = lane_index() / kLanesPerRow;
    const int column = lane_index() % kLanesPerRow * kChunkColumns;
    // The swizzle repeats after eight rows.
    const u32 targets[2] = {to.address(own_row, column), to.address(own_row + kRowsAtOnce, column)};
#pragma unroll
    for (int row = 0; row < kTiling.keys; row += kRowsAtOnce) {
      const u64 start = __shfl_sync(kAllLanes, starts_[row / kWarpSize], row % kWarpSize + own_row);
#pragma unroll
      for (int panel = 0; panel < to.kPanels; ++panel) {
        const int across = column + panel * kPanelColumns;
        const u32 down = (panel * kTiling.keys + row / 8 * 8) * kPanelRowBytes;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the address has come through a shuffle.
        const auto* from = reinterpret_cast<const u16*>(start) + across;
        start_copy<16>((start != 0) & (across < from_.columns),
                       targets[row / kRowsAtOnce % 2] + down, from);
      }
    }
    done.expect_copies();
    __syncwarp();
    return 0;
  }

 protected:
  const Matrices& from_;
  u64 starts_[kRuns];  // Zero for a row that does not exist.
  bool has_holes_;
};

// Float8 passes through the producer's registers. Four lanes widen a row of a panel.
template <class Operands, class Program, ForwardTiling kTiling,
          class Base = TileOfRows<u8, Program, kTiling>>
class TileOfCodes : public Base {
 public:
  KEEL_DEVICE TileOfCodes(const CallArguments& call, const WorkTile<true>& tile,
                          const MappedPool& from, const Scales& scales)
      : Base(call, tile, from), scale_(scale_at(scales, tile.corner.batch, tile.key_head(call))) {
#pragma unroll 1
    for (int column = 0; column < from.matrices.columns; column += 128) {
#pragma unroll
      for (const u64 start : this->starts_) prefetch_if(start != 0, at(start, column));
    }
  }

  KEEL_DEVICE u32 start_loading(auto& to, Barrier& /*done*/) const {
#pragma unroll 1
    for (int run = 0; run < Base::kRuns; ++run) {
      u64 start = 0;
#pragma unroll
      for (int i = 0; i < Base::kRuns; ++i) start = i == run ? this->starts_[i] : start;
#pragma unroll 1
      for (int panel = 0; panel < to.kPanels; panel += 2) widen_two_panels(to, run, panel, start);
    }
    fence_async_proxy();
    __syncwarp();
    return 0;
  }

 private:
  KEEL_DEVICE static const uint4* at(u64 start, int column) {
    return reinterpret_cast<const uint4*>(start + column);  // NOLINT(performance-no-int-to-ptr)
  }

  // For the 32 rows of a run. All the loads start before the first is used.
  KEEL_DEVICE void widen_two_panels(auto& to, int run, int panel, u64 own_start) const {
    const auto row_of = [](int i) { return i / 2 * 8 + lane_index() / 4; };
    const auto column_of = [&](int i) {
      return (panel + i % 2) * kPanelColumns + lane_index() % 4 * 16;
    };
    uint4 codes[8];
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const u64 start = __shfl_sync(kAllLanes, own_start, row_of(i));
#pragma unroll
      for (int j = i; j < i + 2; ++j) {
        const bool exists = (start != 0) & (column_of(j) < this->from_.columns);
        codes[j] = exists ? __ldg(at(start, column_of(j))) : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (to.kPanels % 2 == 1 && panel + i % 2 == to.kPanels) continue;
      dequantize_into<Operands>(to, run * kWarpSize + row_of(i), column_of(i), codes[i], scale_);
    }
  }

  float scale_;
};

template <class Operands, class Program, ForwardTiling kTiling>
KEEL_DEVICE auto find_tile(const CallArguments& call, const WorkTile<Program::kPacked>& tile,
                           const MappedPool& from, const Scales& scales) {
  if constexpr (Operands::kIsQuantized) {
    return TileOfCodes<Operands, Program, kTiling>(call, tile, from, scales);
  } else if constexpr (!Program::kPaged) {
    return ContiguousTile<Program, kTiling>(call, tile, from);
  } else if constexpr (kTiling.page_box_rows > 0) {
    return TileOfBoxes<Program, kTiling>(call, tile, from);
  } else {
    return TileOfRows<u16, Program, kTiling>(call, tile, from);
  }
}

// A warp's way out for its results: through a StoreBuffer and TMA, which let it go on at once.
template <int kColumns>
class Epilogue {
 public:
  template <class Element, class Program, int kWidth>
  KEEL_DEVICE void store(const Accumulator<kWidth>& strip, const MappedTensor& to, Rows rows) {
    buffer_.template store<Element>(strip, to.map, index_in_map<Program::kPacked>(rows));
  }

  template <int kWidth>
  KEEL_DEVICE void add(float4 (*to)[kWarpSize], const Accumulator<kWidth>& sums, int columns) {
    buffer_.add(to, sums, columns);
  }

  KEEL_DEVICE static void wait_until_sent() { StoreBuffer<kColumns>::wait_until_sent(); }

 private:
  StoreBuffer<kColumns> buffer_;
};

// Straight from registers, where shared memory has no room.
template <>
class Epilogue<0> {
 public:
  template <class Element, class Program, int kWidth>
  KEEL_DEVICE void store(const Accumulator<kWidth>& strip, const MappedTensor& to, Rows rows) {
    store_strip<Element, Program::kPeriod>(to.matrices, rows, 0, strip);
  }

  KEEL_DEVICE static void wait_until_sent() {}
};

}  // namespace keel::attention::sm90
