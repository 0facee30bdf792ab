// From a stream, or from the host's coefficients, to planes of samples. A thread takes a block.
#pragma once

#include "jpeg/cuda/kernels/bytes.cuh"
#include "jpeg/cuda/kernels/huffman.cuh"
#include "jpeg/cuda/kernels/idct.cuh"

namespace keel::jpeg::cuda {

// The zigzag runs along the diagonals, downwards on the odd ones, and ends as it began.
KEEL_DEVICE constexpr u32 zigzag_rank(u32 place) {
  const bool is_late = place / 8 + place % 8 > 7;
  if (is_late) place = 63 - place;
  const u32 diagonal = place / 8 + place % 8;
  const u32 rank = diagonal * (diagonal + 1) / 2 + (diagonal % 2 == 1 ? place / 8 : place % 8);
  return is_late ? 63 - rank : rank;
}

// The thread's block.
struct BlockPlace {
  u32 index;  // Among the work's blocks, or beyond them.
  u32 row;
  u32 column;

  KEEL_DEVICE explicit BlockPlace(const BlockWork& work)
      : index((blockIdx.x - work.first_task) * kBlocksPerTask + threadIdx.x),
        row(work.first_row + index / (work.plane.pitch / 8)),
        column(work.first_column + index % (work.plane.pitch / 8)) {}

  KEEL_DEVICE void store(const int (&block)[kCoefficients], const Arguments& arguments,
                         const Plane& plane) const {
    const i64 pitch = plane.pitch;
    u8* samples = at(arguments, plane.samples + 8 * (row * pitch + column));
#pragma unroll
    for (int y = 0; y < 8; ++y) {
      *reinterpret_cast<uint2*>(samples + y * pitch) = pack_bytes(block + 8 * y);
    }
  }
};

class BlockTransformer {
 public:
  KEEL_DEVICE static void run(const Arguments& arguments) {
    const CoefficientWork& work = work_of(blockIdx.x, arguments, arguments.coefficient_planes);
    const BlockPlace place(work);
    if (place.index >= work.count) return;

    const Zigzag zigzag =
        reinterpret_cast<const Zigzag*>(at(arguments, work.coefficients))[place.index];
    int block[kCoefficients];
    bool is_one_row = true;
#pragma unroll
    for (u32 i = 0; i < kCoefficients; ++i) {
      const int coefficient = zigzag.values[zigzag_rank(i)];
      block[i] = static_cast<short>(coefficient * work.quantization[zigzag_rank(i)]);
      is_one_row &= i < 8 || coefficient == 0;
    }
    inverse_dct(block, is_one_row);
    place.store(block, arguments, work.plane);
  }

 private:
  struct alignas(16) Zigzag {
    short values[kCoefficients];
  };
};

// With its start known, a block is decoded, dequantised and transformed in one go, so its
// coefficients never reach global memory.
class BlockDecoder {
 public:
  KEEL_DEVICE static void run(const Arguments& arguments) {
    __shared__ Shared shared;
    const StreamWork& work = work_of(blockIdx.x, arguments, arguments.stream_planes);
    if (at(arguments, arguments.damaged)[work.image] != 0) return;  // Its starts may be missing.
    prepare(shared, work, at(arguments, work.tables)->ac);
    const BlockPlace place(work);
    if (place.index >= work.count) return;

    const BlockStart start =
        at(arguments, work.starts)[place_in_scan(work, place.row, place.column)];
    const bool is_one_row = read_coefficients(shared, at(arguments, work.stream), start);
    int block[kCoefficients];
#pragma unroll
    for (int i = 0; i < kCoefficients; ++i) block[i] = shared.coefficients[i][threadIdx.x];
    inverse_dct(block, is_one_row);
    place.store(block, arguments, work.plane);
  }

 private:
  struct alignas(4) Destination {
    u16 place;  // In the block's rows.
    u16 quantizer;
  };

  struct Shared {
    Lookup table;
    // Threads lie side by side, so at most two of them meet in a bank.
    alignas(16) short coefficients[kCoefficients][kBlocksPerTask];
    Destination zigzag[kCoefficients];
  };

  KEEL_DEVICE static void prepare(Shared& shared, const StreamWork& work, const Lookup& table) {
    copy_to_shared<kBlocksPerTask>(shared.table, table);
    auto* chunks = reinterpret_cast<uint4*>(shared.coefficients);
#pragma unroll
    for (u32 i = 0; i < kCoefficients * sizeof(short) / sizeof(uint4); ++i) {
      chunks[i * kBlocksPerTask + threadIdx.x] = uint4{};
    }
    if (threadIdx.x < kCoefficients) {
      const u32 rank = zigzag_rank(threadIdx.x);
      shared.zigzag[rank] = {static_cast<u16>(threadIdx.x), work.quantization[rank]};
    }
    __syncthreads();
  }

  KEEL_DEVICE static u32 place_in_scan(const StreamWork& work, u32 row, u32 column) {
    const u32 mcu = row / work.vertical * work.mcu_columns + column / work.horizontal;
    return mcu * work.blocks_per_mcu + row % work.vertical * work.horizontal +
           column % work.horizontal;
  }

  // Returns whether they all lie in the first row. The indexer has read the same symbols, and found
  // that none overruns the block or the stream.
  KEEL_DEVICE static bool read_coefficients(Shared& shared, const u32* words, BlockStart start) {
    u32 places = 0;
    const auto put = [&](u32 rank, int value) {
      const Destination to = shared.zigzag[rank];
      shared.coefficients[to.place][threadIdx.x] = static_cast<short>(value * to.quantizer);
      places |= to.place;
    };
    put(0, start.dc);
    SymbolReader reader(words, start.bit);
    for (u32 next = 1; next < kCoefficients;) {
      const Symbol symbol = reader.read(shared.table.entries);
      next += symbol.advance();
      if (symbol.value_bits() > 0) put(next - 1, symbol.value());
    }
    return places < 8;
  }
};

}  // namespace keel::jpeg::cuda
