// Copies by the tensor memory accelerator. One thread issues each.
#pragma once

#include "device/barrier.cuh"
#include "device/tensor_map.h"
#include "device/tile.cuh"

namespace keel::device {

// A row of a tensor of rank 4. Its map's box is one panel of the tile that is moved.
struct RowIndex {
  int outer;
  int inner;
  int row;
  int first_column = 0;
};

// The same in a ragged map, whose `outer` is an offset.
struct RaggedIndex : RowIndex {
  // For a box whose first `count` rows exist. They end at the offset `end`.
  KEEL_DEVICE static RaggedIndex of(int end, int inner, int count, int first_column = 0) {
    return {{end, inner, kRaggedRows - count, first_column}};
  }
};

namespace detail {

// The coordinates are operands 1 to 5, after the map.
// clang-format off
#define KEEL_TENSOR_COPY(operation, options, before, after, ...)                                   \
  if constexpr (kSame<Index, RaggedIndex>)                                                         \
    asm volatile(operation ".5d" options before "[%0, {%1, %2, %3, %4, %5}]" after ";" ::"l"(&map), \
                 "r"(at.first_column + column), "r"(at.row + row), "r"(at.inner), "r"(at.outer),   \
                 "r"(kRaggedRows) __VA_OPT__(,) __VA_ARGS__ : "memory");                           \
  else                                                                                             \
    asm volatile(operation ".4d" options before "[%0, {%1, %2, %3, %4}]" after ";" ::"l"(&map),    \
                 "r"(at.first_column + column), "r"(at.row + row), "r"(at.inner), "r"(at.outer),   \
                 "n"(0) __VA_OPT__(,) __VA_ARGS__ : "memory")

template <class Index>
KEEL_DEVICE void load_panel(const void* to, const TensorMap& map, Index at, int row, int column, Barrier& done) {
  KEEL_TENSOR_COPY("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes",
                   " [%6], ", ", [%7]", "r"(shared_address(to)), "r"(done.address()));
}

template <class Index>
KEEL_DEVICE void prefetch_panel(const TensorMap& map, Index at, int row, int column) {
  KEEL_TENSOR_COPY("cp.async.bulk.prefetch.tensor", ".L2.global", " ", "");
}

template <class Index>
KEEL_DEVICE void store_panel(const void* from, const TensorMap& map, Index at, int row, int column) {
  KEEL_TENSOR_COPY("cp.async.bulk.tensor", ".global.shared::cta.bulk_group", " ", ", [%6]",
                   "r"(shared_address(from)));
}
#undef KEEL_TENSOR_COPY
// clang-format on

}  // namespace detail

// The map takes every `kStep`-th row.
template <int kStep, int kRows, int kColumns, class Index>
KEEL_DEVICE void load_tile(SharedTile<kRows, kColumns>& tile, const TensorMap& map, Index from,
                           Barrier& done) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
#pragma unroll
    for (int row = 0; row < kRows; row += rows_per_box(kRows, kStep)) {
      detail::load_panel(tile.panels[panel][row], map, from, row * kStep, panel * kPanelColumns,
                         done);
    }
  }
}

// Fills one box's worth of a tile's rows, from `first_row` on.
template <int kRows, int kColumns, class Index>
KEEL_DEVICE void load_rows(SharedTile<kRows, kColumns>& tile, int first_row, const TensorMap& map,
                           Index from, Barrier& done) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    detail::load_panel(tile.panels[panel][first_row], map, from, 0, panel * kPanelColumns, done);
  }
}

// Brings a tile into L2, for a load that has to wait for its buffer.
template <int kColumns, class Index>
KEEL_DEVICE void prefetch_tile(const TensorMap& map, Index from) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    detail::prefetch_panel(map, from, 0, column);
  }
}

// The first element of a box in a tensor of rank 3.
struct BoxIndex {
  int outer;
  int row;
  int column;
};

KEEL_DEVICE void load_box(void* to, const TensorMap& map, BoxIndex from, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(from.column), "r"(from.row), "r"(from.outer), "r"(done.address())
      : "memory");
}

KEEL_DEVICE void store_box(const void* from, const TensorMap& map, BoxIndex to) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(to.column), "r"(to.row), "r"(to.outer), "r"(shared_address(from))
      : "memory");
}

// Returns once this thread's stores have read their shared memory.
KEEL_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Returns once they have also written global memory.
KEEL_DEVICE void await_landing() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Both addresses and the size are multiples of 16 bytes.
template <class T>
KEEL_DEVICE void load_bytes(T& to, const void* from, Barrier& done) {
  static_assert(sizeof(T) % 16 == 0);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(from), "n"(sizeof(T)), "r"(done.address())
      : "memory");
}

// A warp's own buffer for results on their way to global memory. It needs no barrier but the
// warp's.
template <int kColumns>
class StoreBuffer {
 public:
  static constexpr int kSumColumns = kColumns / 2;  // In float32.

  // Rounds and writes 16 rows, in several trips if they are wider than the buffer. What lies past
  // the tensor's edges is dropped.
  template <class Element, int kWidth, class Index>
  KEEL_DEVICE void store(const Accumulator<kWidth>& rows, const TensorMap& map, Index to) {
    constexpr int kNow = kWidth < kColumns ? kWidth : kColumns;
    const auto rounded = narrow<Element>(rows.template columns<kNow>(0));
    wait_until_sent();
    store_fragment(tile_, 0, rounded, lane_index_here());
    send([&] {
#pragma unroll
      for (int panel = 0; panel < ceil_div(kNow, kPanelColumns); ++panel) {
        detail::store_panel(tile_.panels[panel], map, to, 0, panel * kPanelColumns);
      }
    });
    if constexpr (kWidth > kNow) {
      to.first_column += kNow;
      store<Element>(rows.template columns<kWidth - kNow>(kNow), map, to);
    }
  }

  // Adds the first `columns`, of which there are some, atomically to Chunks in global memory.
  template <int kWidth>
  KEEL_DEVICE void add(float4 (*to)[kWarpSize], const Accumulator<kWidth>& sums, int columns) {
    static_assert(kWidth <= kSumColumns);
    wait_until_sent();
    write_chunks(reinterpret_cast<Chunks<kWidth>&>(chunks_), sums);
    send([&] {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
          "r"(shared_address(chunks_)), "r"(columns * kWarpRows * int{sizeof(float)})
          : "memory");
    });
  }

  // Also needed before the block exits, which frees the buffer.
  KEEL_DEVICE static void wait_until_sent() {
    await_stores();
    __syncwarp();
  }

 private:
  template <class Issue>
  KEEL_DEVICE static void send(Issue issue) {
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      issue();
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
  }

  union {
    SharedTile<kWarpRows, kColumns> tile_;
    Chunks<kSumColumns> chunks_;
  };
};

}  // namespace keel::device
