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
};

// The map takes every `kStep`-th row.
template <int kStep, int kRows, int kColumns>
KEEL_DEVICE void load_tile(SharedTile<kRows, kColumns>& tile, const TensorMap& map, RowIndex from,
                           Barrier& done) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
#pragma unroll
    for (int row = 0; row < kRows; row += rows_per_box(kRows, kStep)) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(tile.panels[panel][row])),
          "l"(&map), "r"(panel * kPanelColumns), "r"(from.row + row * kStep), "r"(from.inner),
          "r"(from.outer), "r"(done.address())
          : "memory");
    }
  }
}

// Brings a tile into L2, for a load that has to wait for its buffer.
template <int kColumns>
KEEL_DEVICE void prefetch_tile(const TensorMap& map, RowIndex from) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(column), "r"(from.row), "r"(from.inner), "r"(from.outer));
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

// Delivers to the same buffer and barrier in each of the cluster's `kBlocks` blocks.
template <int kBlocks>
KEEL_DEVICE void multicast_box(void* to, const TensorMap& map, BoxIndex from, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(from.column), "r"(from.row), "r"(from.outer), "r"(done.address()),
      "h"(u16{(1 << kBlocks) - 1})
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
class Outbox {
 public:
  // The float32 form: half as many columns, as each thread holds them.
  using Sums = Accumulator<kColumns / 2>;
  using SumChunks = Chunks<kColumns / 2>;

  // Rounds and writes 16 rows, in several trips if they are wider than the buffer. What lies past
  // the tensor's edges is dropped.
  template <class Element, int kWidth>
  KEEL_DEVICE void store(const Accumulator<kWidth>& rows, const TensorMap& map, RowIndex to) {
    struct Parts {
      Fragment<kColumns> parts[kWidth / kColumns];
    };
    const auto rounded = __builtin_bit_cast(Parts, narrow<Element>(rows));
#pragma unroll
    for (int part = 0; part < kWidth / kColumns; ++part) {
      wait_until_sent();
      store_fragment(tile_, 0, rounded.parts[part], lane_index_here());
      send([&] {
#pragma unroll
        for (int panel = 0; panel < tile_.kPanels; ++panel) {
          asm volatile(
              "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], "
              "[%5];" ::"l"(&map),
              "r"(part * kColumns + panel * kPanelColumns), "r"(to.row), "r"(to.inner),
              "r"(to.outer), "r"(shared_address(tile_.panels[panel]))
              : "memory");
        }
      });
    }
  }

  // Rounds and writes the first `rows` x `columns` of `sums` without TMA, whose boxes are too wide
  // for half a panel. Rows start on 16-byte boundaries, and `columns` is a multiple of 8.
  template <class Element>
  KEEL_DEVICE void store(const Sums& sums, u16* to, i64 row_stride, int rows, int columns) {
    constexpr u32 kChunksPerRow = kColumns / 2 / 8;
    const auto fragment = narrow<Element>(sums);
    wait_until_sent();
    const int lane = lane_index_here();
    store_fragment(tile_, 0, fragment, lane);
    __syncwarp();
#pragma unroll 1
    for (u32 i = lane; i < kWarpRows * kChunksPerRow; i += kWarpSize) {
      const int row = i / kChunksPerRow;
      const int column = i % kChunksPerRow * 8;
      if (row < rows && column < columns) {
        *reinterpret_cast<uint4*>(to + row * row_stride + column) =
            *static_cast<const uint4*>(__cvta_shared_to_generic(tile_.address(row, column)));
      }
    }
  }

  // Adds atomically to global memory.
  KEEL_DEVICE void add(const Sums& sums, SumChunks& to) {
    wait_until_sent();
    write_chunks(chunks_, sums);
    send([&] {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(&to),
          "r"(shared_address(chunks_)), "n"(sizeof(SumChunks))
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
    SumChunks chunks_;
  };
};

}  // namespace keel::device
