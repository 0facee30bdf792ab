// The kernels that turn keys and values into the tiles of codes.cuh. A block copies 128 rows to
// shared memory, each warp encodes a strip of them there, and the block writes the finished tile.
#pragma once

#include "attention/cuda/kernels/schedule.cuh"
#include "attention/sm90/kernels/codes.cuh"
#include "device/memory.cuh"

namespace keel::attention::sm90 {

template <class Operands, bool kPacked, u32 kPeriod>
class Quantizer {
  using Element = typename Operands::Element;
  using Keys = KeyCodes<Element, Operands::kQkWidth>;
  using Values = ValueCodes<Operands::kValueWidth>;

  static constexpr Tiles kTiles{kCodedKeys, kPeriod};
  static constexpr int kWarps = kQuantizingThreads / kWarpSize;
  // The keys of a tile share the largest of their steps, unless that costs one of them two bits.
  static constexpr float kMostCoarsening = 4;
  static constexpr int kSampledKeys = 27;
  // Above this, a centre's product with a query's codes could overflow.
  static constexpr float kLargestCentre = 0x1p100F;

  template <class Codes, int kWidth>
  struct Shared {
    Codes codes;
    SharedTile<kCodedKeys, kWidth> rows;
  };

 public:
  KEEL_DEVICE Quantizer(const QuantizingArguments& arguments, u32 item)
      : arguments_(arguments),
        item_(locate<kPacked, kTiles, true>(arguments.call, item,
                                            arguments.call.program.heads / arguments.call.group)) {}

  KEEL_DEVICE void quantize_keys() const {
    constexpr int kWidth = Operands::kQkWidth;
    static_assert(sizeof(Keys) == bytes_of_key_codes(kWidth));
    if (!is_needed()) return;
    auto& [tile, rows] = shared_storage<Shared<Keys, kWidth>>();
    start_loading(rows);
    if (threadIdx.x < kWidth) tile.centre[threadIdx.x] = find_centre(threadIdx.x);
    await_copies<0>();
    __syncthreads();

    const int first_row = warp_index() * kWarpRows;
    auto keys = widen<Element>(load_fragment(rows, first_row));
    const float without[2] = {largest_in_row(keys, 0), largest_in_row(keys, 1)};
    const auto centre = tile.spread_centre();
#pragma unroll
    for (int i = 0; i < keys.kSize; ++i) keys[i] -= centre[i];

    // A key that the centre would cost precision goes without it. So even a centre that comes from
    // masked keys, which may hold anything, does no harm.
    bool is_centred[2];
    float steps[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_row + keys.first_row() + 8 * row;
      const float with = largest_in_row(keys, row);
      is_centred[row] = with <= 2 * without[row] || !exists(key);
      const float step = int8_step(is_centred[row] ? with : without[row]);
      steps[row] = step;
      if (lane_index() % 4 == 0)
        tile.steps[place_among_bytes(key)] = is_centred[row] ? step : -step;
    }
    if (!__all_sync(kAllLanes, is_centred[0] && is_centred[1])) {
      const auto whole = widen<Element>(load_fragment(rows, first_row));
#pragma unroll
      for (int i = 0; i < keys.kSize; ++i)
        keys[i] = is_centred[keys.which_row(i)] ? keys[i] : whole[i];
    }

    const bool are_all_centred = __syncthreads_and(is_centred[0] && is_centred[1]) != 0;
    const float4 four = reinterpret_cast<const float4*>(tile.steps)[lane_index_here()];
    const float shared_step =
        max_lanes<kWarpSize>(fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
    const bool share_a_step = __syncthreads_and(are_all_centred && exists(kCodedKeys - 1) &&
                                                steps[0] * kMostCoarsening >= shared_step &&
                                                steps[1] * kMostCoarsening >= shared_step) != 0;
    if (share_a_step) {
      steps[0] = steps[1] = shared_step;
      if (threadIdx.x < kCodedKeys) tile.steps[threadIdx.x] = shared_step;
    }
    if (threadIdx.x == 0) tile.are_all_centred = are_all_centred, tile.share_a_step = share_a_step;
    const auto codes = to_int8(keys, {__fdividef(1, steps[0]), __fdividef(1, steps[1])});
    store_fragment(tile.codes, first_row, codes, lane_index_here());
    write(tile);
  }

  KEEL_DEVICE void quantize_values() const {
    constexpr int kWidth = Operands::kValueWidth;
    static_assert(sizeof(Values) == bytes_of_value_codes(kWidth) && kWidth <= kWarps * kWarpRows);
    if (!is_needed()) return;
    auto& [tile, rows] = shared_storage<Shared<Values, kWidth>>();
    start_loading(rows);
    constexpr u32 kOnes = 0x38383838;
    static_assert(kColumnsOfOnes * kCodedKeys == kQuantizingThreads * sizeof(kOnes));
    reinterpret_cast<u32*>(tile.codes.panels[0][kWidth])[threadIdx.x] = kOnes;
    await_copies<0>();
    __syncthreads();

    const int warp = warp_index();
    const int first_column = warp * kWarpRows;
    const bool has_strip = first_column < kWidth;
    const auto values = widen<Element>(load_transposed(rows, has_strip ? first_column : 0));
    // NaN stays NaN in float8, and an infinity makes all of its tile NaN.
    float largest = kLeastMagnitude;
#pragma unroll
    for (const float value : values.values) largest = fmaxf(largest, fabsf(value));
    // The rows have been read by then, and so have room.
    float* of_warps = reinterpret_cast<float*>(&rows);
    largest = max_lanes<kWarpSize>(largest);
    __syncthreads();
    if (lane_index() == 0) of_warps[warp] = largest;
    __syncthreads();
    const float step = max_lanes<kWarps>(of_warps[lane_index() % kWarps]) * (1 / kTopFloat8);

    const float factor = __fdividef(1, step);
    const auto codes = to_bytes(values, [&](int, float4 four) {
      return Float8E4M3::pack(four.x * factor, four.y * factor) |
             u32{Float8E4M3::pack(four.z * factor, four.w * factor)} << 16;
    });
    if (has_strip) store_fragment(tile.codes, first_column, codes);
    if (threadIdx.x == 0) tile.step = step;
    write(tile);
  }

 private:
  KEEL_DEVICE int first_key() const { return kTiles.first_of(item_.rank); }

  KEEL_DEVICE bool exists(int row) const {
    return first_key() + row * int{kPeriod} < item_.sequence.keys;
  }

  // Past the end of a list, a sequence has no keys.
  KEEL_DEVICE bool is_needed() const {
    return exists(0) && item_.sequence.queries > arguments_.most_decoded;
  }

  KEEL_DEVICE const Element* row_of_key(int key) const {
    const Rows row = key_rows<kPacked>(item_.sequence, item_.slice, key);
    return row_of<Element>(arguments_.from.tensor, row.batch, row.head, row.first);
  }

  // Rows past the sequence's end arrive as zeros, and so do columns past the head's.
  template <int kWidth>
  KEEL_DEVICE void start_loading(SharedTile<kCodedKeys, kWidth>& to) const {
    constexpr int kChunks = kWidth / kChunkColumns;
    const Element* first = row_of_key(first_key());
#pragma unroll
    for (int pass = 0; pass < kCodedKeys * kChunks / kQuantizingThreads; ++pass) {
      const u32 chunk = pass * kQuantizingThreads + threadIdx.x;
      const int row = chunk / kChunks;
      const int column = chunk % kChunks * kChunkColumns;
      const bool is_read = exists(row) & (column < arguments_.from.columns);
      const i64 offset = row * int{kPeriod} * arguments_.from.tensor.strides[2] + column;
      start_copy<16>(is_read, to.address(row, column), first + (is_read ? offset : 0));
    }
    commit_copies();
  }

  // Any centre gives the same exact scores, so a sample will do, and each block finds it again in
  // place of a kernel of its own. Unlike a mean, a median of medians ignores outliers and NaN.
  KEEL_DEVICE Element find_centre(int column) const {
    if (column >= arguments_.from.columns) return {};
    const Element* first = row_of_key(0) + column;
    float sample[kSampledKeys];
#pragma unroll
    for (int i = 0; i < kSampledKeys; ++i) {
      const int key = __umulhi(item_.sequence.keys, u32((u64(2 * i + 1) << 31) / kSampledKeys));
      sample[i] = float(first[key * arguments_.from.tensor.strides[2]]);
    }
#pragma unroll
    for (int next = 0; next < kSampledKeys / 2; ++next) {
      // The medians queue up behind the sample, in the places that have been used.
      const auto at = [&](int i) { return sample[(3 * next + i) % kSampledKeys]; };
      sample[next] = fmaxf(fminf(at(0), at(1)), fminf(fmaxf(at(0), at(1)), at(2)));
    }
    const float median = sample[kSampledKeys / 2 - 1];
    return round_to<Element>(fabsf(median) <= kLargestCentre ? median : 0);
  }

  // A warp reads 16 columns as the rows of a Fragment.
  template <int kWidth>
  KEEL_DEVICE static Fragment<kCodedKeys> load_transposed(
      const SharedTile<kCodedKeys, kWidth>& tile, int first_column) {
    const int lane = lane_index();
    struct {
      uint4 squares[kCodedKeys / 16];
    } own;
#pragma unroll
    for (int step = 0; step < kCodedKeys / 16; ++step) {
      own.squares[step] = load_transposed_fragments(
          tile.address(step * 16 + lane / 16 * 8 + lane % 8, first_column + lane / 8 % 2 * 8));
    }
    return __builtin_bit_cast(Fragment<kCodedKeys>, own);
  }

  template <class Codes>
  KEEL_DEVICE void write(const Codes& tile) const {
    constexpr int kChunks = Codes::kUsedBytes / sizeof(uint4);
    const u32 thread = warp_index() * kWarpSize + lane_index_here();
    __syncthreads();
    auto* to = static_cast<uint4*>(
        find_codes<kPacked, kPeriod>(arguments_.to, item_.sequence, item_.slice, first_key()));
#pragma unroll
    for (int first = 0; first < kChunks; first += kQuantizingThreads) {
      const u32 i = first + thread;
      if (i < kChunks) to[i] = reinterpret_cast<const uint4*>(&tile)[i];
    }
  }

  const QuantizingArguments& arguments_;
  const Item item_;
};

}  // namespace keel::attention::sm90
