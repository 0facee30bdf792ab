// The forward pass in 8 bits. It has the roles, the pipeline and the epilogue of forward.cuh, and
// its producers fetch the tiles of codes.cuh. Each consumer warpgroup quantizes its own queries.
//
// In its turn, a warpgroup starts P V for one tile and S = Q K^T for the next. It adds P V to the
// output, and turns S into weights under the other warpgroup's products. The instructions for each
// score are the limit, so an unmodified tile whose keys share a step stays in integers.
//
// Each tile's weights are relative to its own greatest scores, and its P V starts from zero. So
// neither float8's short range nor the tensor cores' short sums lose more as the keys grow.
#pragma once

#include "attention/sm90/kernels/codes.cuh"
#include "attention/sm90/kernels/forward.cuh"

namespace keel::attention::sm90 {

template <class Operands, class Program>
struct SourceOfCodes {
  using Keys = KeyCodes<typename Operands::Element, Operands::kQkWidth>;
  using Values = ValueCodes<Operands::kValueWidth>;

  // As in transfers.cuh.
  class Transfer {
   public:
    KEEL_DEVICE explicit Transfer(const void* from) : from_(from) {}

    KEEL_DEVICE bool has_holes() const { return false; }

    template <class Codes>
    KEEL_DEVICE u32 start_loading(Codes& to, Barrier& done) const {
      in_one_lane([&] { load_bytes(reinterpret_cast<u8(&)[Codes::kUsedBytes]>(to), from_, done); });
      return Codes::kUsedBytes;
    }

   private:
    const void* from_;
  };

  KEEL_DEVICE static Transfer find(const CallArguments& call,
                                   const WorkTile<Program::kPacked>& tile, const MappedPool& from,
                                   const Scales& /*scales*/) {
    return Transfer(find_codes<Program::kPacked, Program::kPeriod>(
        from.matrices.tensor, tile.sequence(call.program), tile.key_head(call), tile.corner.key));
  }
};

// A float8_e4m3 code is nearly a logarithm, with 8 codes to a factor of two. So a weight's code is
// its score, scaled, shifted and rounded, and takes no exponential. That errs by 3.1% where exact
// rounding would by 2.7%. At the top code, the line between powers of two lies as far above the
// exponential as it does on average, so the sums have no bias.
struct WeightCodes {
  // A float16 counts these, so one conversion rounds two codes, stops them at 0, and keeps NaN.
  static constexpr float kUnit = 0x1p-24F;
  static constexpr float kTop = 126 * kUnit;
  static constexpr float kPerScore = 8 * kLog2E * kUnit;
  // A larger shift would be rounded by a visible part of a code.
  static constexpr float kLargestShift = 0x1p16F * kUnit;

  // The slope for a float whose bits count steps of this size. It stops at 8 codes for a step,
  // which is far less than the rounding of the products.
  KEEL_DEVICE static float per_subnormal(float step) {
    return fminf(step * (kPerScore * 0x1p49F) * 0x1p100F, 0x1.fp127F);
  }

  KEEL_DEVICE static u32 pack(float4 scores, float slope, float shift) {
    const auto code = [&](float score) { return fmaf(score, slope, shift); };
    const float4 codes{code(scores.x), code(scores.y), code(scores.z), code(scores.w)};
    u32 low, high;
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(low) : "f"(codes.y), "f"(codes.x));
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(high) : "f"(codes.w), "f"(codes.z));
    return __byte_perm(low, high, 0x6420);
  }
};

template <class Operands, ForwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline =
              ForwardPipeline<Operands, kTiling, Program, SourceOfCodes<Operands, Program>>>
struct EightBitForward : Pipeline {
  static_assert(kTiling.keys == kCodedKeys && !kFeatures.drops && !Program::kPaged);

  static constexpr Registers kRegisters = kMostForConsumers;

  struct Shared : Pipeline::Shared {
    SharedBytes<kTiling.rows(), Operands::kQkWidth> query_codes;
  };

  using Base = typename Forward<Operands, kTiling, kFeatures, Program, Pipeline>::Consumer;

  class Consumer : Base {
    using typename Base::Element;
    using typename Base::Output;
    using typename Base::Scores;
    using typename Base::Softmax;
    using typename Base::Work;
    using Weights = ByteFragment<kCodedKeys>;
    using TileOutput = Accumulator<Operands::kValueWidth + kColumnsOfOnes>;

    using Base::call_, Base::flags_, Base::key_use_, Base::shared_, Base::value_use_, Base::warp_;
    using Base::keys;

    // Of the thread's two rows.
    struct Queries {
      float steps[2];
      float shifts[2];  // The products with the keys' centre, in steps.
    };

    struct WeighedTile {
      Weights weights;
      float peaks[2];  // The scores that the top code stands for, as Softmax takes them.
    };

   public:
    using Base::Base;

    KEEL_DEVICE void run() {
      Base::run_items([&](Output& output, Softmax& softmax) { attend(output, softmax); });
    }

   private:
    KEEL_DEVICE void attend(Output& output, Softmax& softmax) {
      const Queries queries = quantize_queries();
      IntegerSums products;
      this->ping_pong().wait();
      start_products(products);
      this->ping_pong().pass();

      WeighedTile tile;
      for (;;) {
        this->await_values();
        const bool stays_in_integers = Program::kUnmodified &&
                                       !(flags_ & (Tile::kMasked | Tile::kClipped)) &&
                                       warp_uniform(int{keys().share_a_step});
        finish_int8_product(products);
        tile = stays_in_integers ? weigh(products, queries)
                                 : weigh(scores_of(products, queries), queries);
        // No sooner: an arrival can overtake the loads of the steps, until they have been used.
        shared_.key_pipe.release_as_warp(key_use_);
        if (flags_ & Work::kEndsItem) break;

        TileOutput sums;
        this->ping_pong().wait();
        start_float8_product(sums, tile.weights, rows_of(values().codes));
        ++key_use_;
        this->await_keys();
        start_products(products);
        this->ping_pong().pass();
        add_tile<1>(output, softmax, tile, sums);
      }

      TileOutput sums;
      start_float8_product(sums, tile.weights, rows_of(values().codes));
      add_tile<0>(output, softmax, tile, sums);
    }

    KEEL_DEVICE Queries quantize_queries() {
      shared_.query_pipe.wait(this->query_use_);
      const auto rows = widen<Element>(load_fragment(shared_.queries, warp_ * kWarpRows));
      const auto centre = keys().spread_centre();
      float products[2] = {0, 0};
#pragma unroll
      for (int i = 0; i < rows.kSize; ++i) products[rows.which_row(i)] += rows[i] * centre[i];

      Queries queries;
      float factors[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float step = int8_step(largest_in_row(rows, row));
        factors[row] = __fdividef(1, step);
        // A NaN goes into the shift alone, where a mask can still hide it.
        queries.shifts[row] = sum_lanes<4>(products[row]) * factors[row];
        queries.steps[row] = fmaxf(step, kLeastMagnitude / kTopInteger);
      }
      store_fragment(query_codes(), warp_ * kWarpRows, to_int8(rows, factors));
      this->release_queries();
      fence_async_proxy();
      NamedBarrier{1 + kTiling.groups + this->group(), kWarpgroupSize}.sync();
      return queries;
    }

    KEEL_DEVICE void start_products(IntegerSums& products) const {
      start_int8_product(products, rows_of(query_codes(), this->group() * kWarpgroupRows),
                         rows_of(keys().codes));
    }

    // A product's distance below the peak is exact, and its bits are already a subnormal float.
    KEEL_DEVICE WeighedTile weigh(const IntegerSums& products, const Queries& queries) const {
      const int* values = products.values;
      int peaks[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
      for (int i = 4; i < Scores::kSize; ++i) peaks[i % 4] = max(peaks[i % 4], values[i]);
      const float key_step = keys().steps[0];
      WeighedTile tile;
      float slopes[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        peaks[row] = reduce_lanes<4>(max(peaks[2 * row], peaks[2 * row + 1]),
                                     [](int a, int b) { return max(a, b); });
        tile.peaks[row] =
            fmaf(float(peaks[row]), key_step, queries.shifts[row]) * queries.steps[row];
        slopes[row] = WeightCodes::per_subnormal(key_step * queries.steps[row] * call_.scale);
      }
      Scores distances;
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        distances[i] = __int_as_float(peaks[Scores::which_row(i)] - values[i]);
      }
      tile.weights = to_bytes(distances, [&](int row, float4 four) {
        return WeightCodes::pack(four, -slopes[row], WeightCodes::kTop);
      });
      return tile;
    }

    // Unless the program modifies them, each row's are in steps of its query.
    KEEL_DEVICE Scores scores_of(const IntegerSums& products, const Queries& queries) const {
      const float4* own_steps =
          reinterpret_cast<const float4*>(keys().steps) + lane_index_here() % 4;
      Scores scores;
      const auto convert = [&](auto shift_for) {
#pragma unroll
        for (int i = 0; i < Scores::kSize; ++i) {
          const float4 four = own_steps[i / 8 * 4];
          const float step = i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
          scores[i] = fmaf(float(products.values[i]), fabsf(step),
                           shift_for(step, queries.shifts[Scores::which_row(i)]));
        }
      };
      if (warp_uniform(int{keys().are_all_centred})) {
        convert([](float, float shift) { return shift; });
      } else {
        convert([](float step, float shift) { return shift * (step > 0 ? 1.0F : 0.0F); });
      }
      this->apply_program(scores, {call_.scale * queries.steps[0], call_.scale * queries.steps[1]});
      return scores;
    }

    KEEL_DEVICE WeighedTile weigh(Scores scores, const Queries& queries) const {
      WeighedTile tile;
      float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
      for (int i = 4; i < Scores::kSize; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
      float pivots[2];
      float slopes[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float peak = max_lanes<4>(fmaxf(peaks[2 * row], peaks[2 * row + 1]));
        const float step = Program::kUnmodified ? queries.steps[row] : 1;
        tile.peaks[row] = peak * step;
        pivots[row] = peak == -kInfinity ? 0 : peak;
        // Never zero, which would make NaN of a masked score.
        slopes[row] = Program::kUnmodified
                          ? fmaxf(step * (call_.scale * WeightCodes::kPerScore), 0x1p-126F)
                          : WeightCodes::kPerScore;
      }
      const float largest = fmaxf(fabsf(pivots[0] * slopes[0]), fabsf(pivots[1] * slopes[1]));
      if (__builtin_expect(__any_sync(kAllLanes, largest > WeightCodes::kLargestShift), 0)) {
#pragma unroll
        for (int i = 0; i < Scores::kSize; ++i) scores[i] -= pivots[Scores::which_row(i)];
        pivots[0] = pivots[1] = 0;
      }
      tile.weights = to_bytes(scores, [&](int row, float4 four) {
        return WeightCodes::pack(four, slopes[row],
                                 fmaf(-pivots[row], slopes[row], WeightCodes::kTop));
      });
      return tile;
    }

    // To the softmax, the tile is one score in each row, its peak, that counts as often as its
    // weights add up to. `kLater` products have started since that of `sums`.
    template <int kLater>
    KEEL_DEVICE void add_tile(Output& output, Softmax& softmax, const WeighedTile& tile,
                              TileOutput& sums) {
      Accumulator<8> peaks{{tile.peaks[0], tile.peaks[0], tile.peaks[1], tile.peaks[1]}};
      const auto rescale = softmax.observe(peaks);
      if (rescale.needed) output.scale_rows(rescale.factors[0], rescale.factors[1]);
      softmax.exponentiate(peaks);
      const float shares[2] = {peaks[0] * (1 / Float8E4M3::kLargest),
                               peaks[2] * (1 / Float8E4M3::kLargest)};

      float factors[2] = {shares[0] * values().step, shares[1] * values().step};
      // Their use ends the load of the step, which the release could otherwise overtake.
      asm volatile("" : "+f"(factors[0]), "+f"(factors[1]));
      finish<kLater>(sums);
      shared_.value_pipe.release_as_warp(value_use_++);
#pragma unroll
      for (int i = 0; i < Output::kSize; ++i) {
        output[i] = fmaf(sums[i], factors[Output::which_row(i)], output[i]);
      }
      // All four lanes of a row have its whole sum.
      softmax.add(
          {sums[Output::kSize] * (shares[0] / 4), sums[Output::kSize + 2] * (shares[1] / 4)});
    }

    KEEL_DEVICE const auto& values() const {
      return shared_.values[shared_.value_pipe.stage(value_use_)];
    }
    KEEL_DEVICE auto& query_codes() const { return static_cast<Shared&>(shared_).query_codes; }
  };
};

}  // namespace keel::attention::sm90
