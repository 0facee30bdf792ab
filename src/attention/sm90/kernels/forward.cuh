// The forward pass. forward_pipeline.cuh says how its operands arrive.
//
// Each consumer warpgroup owns 64 rows of queries. It starts S = Q K^T for one tile and O += P V
// for the tile before, and modifies and observes S under the second product. The warpgroups
// take turns to start products, so that one's exponentials run under the others' products.
#pragma once

#include "attention/cuda/kernels/dropout.cuh"
#include "attention/cuda/kernels/softmax.cuh"
#include "attention/sm90/kernels/forward_pipeline.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

template <class Operands, ForwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline = ForwardPipeline<Operands, kTiling, Program>>
struct Forward : Pipeline {
  static constexpr bool kCopiesPages =
      Program::kPaged && kTiling.page_box_rows == 0 && !Operands::kIsQuantized;
  static constexpr Registers kRegisters = [] {
    if (kTiling.groups == 3) return Registers{160, 0, 32};
    if (kTiling.resident_blocks == 3) return Registers{136, 0, 24};
    // Copies give the producers more to keep, and sequences the scheduler.
    if (Operands::kIsQuantized) return Registers{208, 0, 88};
    if (kCopiesPages) return Registers{216, 0, 72};
    return Program::kPacked ? Registers{224, 0, 56} : Registers{};
  }();
  static_assert(sizeof(typename Pipeline::Shared) <= shared_bytes(kTiling.resident_blocks));

  class Consumer {
   protected:  // eight_bit_forward.cuh replaces `attend`.
    using Element = typename Operands::Element;
    using Scores = Accumulator<kTiling.keys>;
    using Output = Accumulator<Operands::kValueWidth>;
    using Softmax = OnlineSoftmax<Program::kUnmodified>;
    using Shared = typename Pipeline::Shared;
    using Work = typename Pipeline::Work;

    static constexpr bool kSoftmaxIsLimit =
        Operands::kQkWidth <=
        (Program::kUnmodified && !kTiling.holds_queries && kTiling.groups == 2 ? 96 : 128);
    // There it pays to skip the search for the greatest scores, and to weigh a tile twice in the
    // rare case that they have grown. Short items gain nothing, and looking up blocks leaves no
    // registers.
    static constexpr bool kSpeculates = kSoftmaxIsLimit && !Program::kPacked &&
                                        Program::kBlocks != Blocks::kAnySize &&
                                        !kFeatures.finds_max_scores && !kFeatures.drops;
    static constexpr u32 kStartsItem = 2 * Work::kHasHoles;  // A flag of the consumers' own.

   public:
    KEEL_DEVICE Consumer(const ForwardArguments& arguments, Shared& shared, int warp)
        : arguments_(arguments), shared_(shared), warp_(warp) {}

    KEEL_DEVICE void run() {
      run_items([&](Output& output, Softmax& softmax) { attend(output, softmax); });
    }

   protected:
    KEEL_DEVICE void run_items(auto attend) {
      ping_pong().play([&] {
        for (await_keys(); !(flags_ & Work::kEndsWork); ++key_use_, await_keys()) {
          Output output{};
          Softmax softmax(call_.scale);
          if (flags_ & Tile::kExists) {
            attend(output, softmax);
          } else {
            shared_.key_pipe.release_as_warp(key_use_);
          }
          store_output(output, softmax);
        }
      });
      shared_.epilogues[warp_].wait_until_sent();
    }

    KEEL_DEVICE void attend(Output& output, Softmax& softmax) {
      auto query = await_queries();
      Scores scores;
      ping_pong().wait();
      start_product<Element>(scores, query, rows_of(keys()));
      ping_pong().pass();
      finish<0>(scores);
      // No sooner: an arrival can overtake the loads before it, until their values have been used.
      if (kTiling.holds_queries) release_queries();

      // Every pass but the first starts with the previous tile's P V still running. Entering the
      // loop there keeps the program, which is most of the compile time, to a single copy.
      Fragment<kTiling.keys> weights;
      flags_ |= kStartsItem;
      for (;;) {
        shared_.key_pipe.release_as_warp(key_use_);
        if (!kTiling.holds_queries && (flags_ & Work::kEndsItem)) release_queries();
        apply_program(scores, {call_.scale, call_.scale});
        typename Softmax::Rescale rescale{};
        if (!kSpeculates || !softmax.is_settled()) rescale = softmax.observe(scores);

        // No sooner may `weights` change: the product reads it, and ptxas does not see that here.
        finish<0>(output, scores);
        if (!(flags_ & kStartsItem)) shared_.value_pipe.release_as_warp(value_use_ - 1);
        if (rescale.needed) output.scale_rows(rescale.factors[0], rescale.factors[1]);
        weights = weigh(scores, softmax, output);
        if (flags_ & Work::kEndsItem) break;

        ++key_use_;
        await_keys();
        ping_pong().wait();
        start_product<Element>(scores, query, rows_of(keys()));
        start_adding_product<Element>(output, weights, columns_of(await_values()));
        ++value_use_;
        ping_pong().pass();
        finish<1>(scores);
      }

      start_adding_product<Element>(output, weights, columns_of(await_values()));
      finish<0>(output);
      shared_.value_pipe.release_as_warp(value_use_++);
    }

    KEEL_DEVICE Fragment<kTiling.keys> weigh(Scores& scores, Softmax& softmax,
                                             Output& output) const {
      for (;;) {
        Scores weights = scores;
        const float2 sums = softmax.exponentiate(weights);
        if constexpr (kFeatures.drops) drop(weights, survivors());
        const auto rounded = narrow<Element>(weights);
        if (!kSpeculates || softmax.fits(sums)) {
          softmax.add(sums);
          return rounded;
        }
        const auto rescale = softmax.observe(scores);
        output.scale_rows(rescale.factors[0], rescale.factors[1]);
      }
    }

    // A modification sees the scores times the `scales` of their rows.
    KEEL_DEVICE void apply_program(Scores& scores, const float (&scales)[2]) const {
      const auto corner = first_pair();
      if constexpr (!Program::kUnmodified) {
        for_each_pair<Program::kScoreReadsRows>(corner, [&](const auto& pair, int i) {
          scores[i] = Program::score(pair, scores[i] * scales[Scores::which_row(i)]);
        });
      }
      if (!(flags_ & (Tile::kMasked | Tile::kClipped | Work::kHasHoles))) return;
      if constexpr (Program::kPaged) {
        if (flags_ & Work::kHasHoles) {
          const Work& tile = notes().tile;
          hide_holes(scores, find_holes<Program, kTiling.keys>(
                                 call_.program, tile.sequence(call_.program), tile.corner.key));
        }
      }
      if (flags_ & Tile::kMasked) {
        for_each_pair<Program::kMaskReadsRows>(corner, [&](const auto& pair, int i) {
          scores[i] = Program::keep(pair) ? scores[i] : -kInfinity;
        });
      }
      if (flags_ & Tile::kClipped) hide_invalid(scores, corner.template validity<false>());
    }

    // A function that reads rows is compiled twice, since plain ones take half the loads.
    template <bool kReadsRows>
    KEEL_DEVICE void for_each_pair(const Pair<Program>& corner, auto visit) const {
      const auto pair = [&](int i) {
        return corner.moved(Scores::row_offset(i), Scores::column_offset(i));
      };
      if constexpr (kReadsRows && Program::kPeriod == 1) {
        if (Program::has_plain_rows({call_.program}, notes().tile.corner.key + kTiling.keys)) {
#pragma unroll
          for (int i = 0; i < Scores::kSize; ++i) {
            visit(PairInPlainRows<Program>{pair(i), corner.key, Scores::column_offset(i)}, i);
          }
          return;
        }
      }
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) visit(pair(i), i);
    }

    KEEL_DEVICE u64 survivors() const {
      const auto first = first_pair();
      return kept_by_dropout<kTiling.keys, false>(
          call_.dropout, {first.batch, first.head, first.query, first.key});
    }

    KEEL_DEVICE void store_output(Output& output, const Softmax& softmax) {
      const Work tile = notes().tile;
      const float one = poisoned<Program::kPacked>(1, tile.sequence(call_.program));
      Rows rows = tile.queries(call_).moved(first_query() * Program::kPeriod);
      rows.head += head_in_tile();

      const typename Softmax::Total totals[2] = {softmax.total(0), softmax.total(1)};
      const float scale = kFeatures.drops ? call_.dropout.rule.scale * one : one;
      output.scale_rows(totals[0].reciprocal * scale, totals[1].reciprocal * scale);
      shared_.epilogues[warp_].template store<Element, Program>(output, arguments_.output, rows);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        store_totals<kFeatures.finds_max_scores>(
            arguments_.totals, call_.program,
            rows.moved((Scores::first_row() + 8 * row) * Program::kPeriod), totals[row].lse * one,
            totals[row].lse_residual, kFeatures.finds_max_scores ? softmax.greatest(row) : 0);
      }
    }

    KEEL_DEVICE auto await_queries() {
      shared_.query_pipe.wait(query_use_);
      if constexpr (kTiling.holds_queries) {
        return load_fragment(shared_.queries, warp_ * kWarpRows);
      } else {
        return rows_of(shared_.queries, group() * kWarpgroupRows);
      }
    }

    KEEL_DEVICE void release_queries() { shared_.query_pipe.release_as_warp(query_use_++); }

    KEEL_DEVICE void await_keys() {
      shared_.key_pipe.wait(key_use_);
      // The tensor cores see what cp.async has written only after a fence.
      if constexpr (kCopiesPages) fence_async_proxy();
      flags_ = warp_uniform(notes().tile.flags);
    }

    KEEL_DEVICE const auto& await_values() const {
      shared_.value_pipe.wait(value_use_);
      if constexpr (kCopiesPages) fence_async_proxy();
      return shared_.values[shared_.value_pipe.stage(value_use_)];
    }

    KEEL_DEVICE auto ping_pong() const {
      return PingPong<kTiling.ping_pong ? kTiling.groups : 0>{group()};
    }

    KEEL_DEVICE Pair<Program> first_pair() const {
      return Pair<Program>::at(call_.program, notes(), first_query() + Scores::first_row(),
                               Scores::first_column(), head_in_tile());
    }

    KEEL_DEVICE const auto& keys() const { return shared_.keys[shared_.key_pipe.stage(key_use_)]; }
    KEEL_DEVICE const auto& notes() const { return shared_.notes[key_use_ % Pipeline::kNotes]; }
    KEEL_DEVICE int group() const { return u32(warp_) / kWarpsPerGroup; }

    // A tile's rows run through the queries of one head after another.
    KEEL_DEVICE int head_in_tile() const {
      return kTiling.heads == 1 ? 0 : u32(warp_ * kWarpRows) / Pipeline::kQueries;
    }
    KEEL_DEVICE int first_query() const {
      return warp_ * kWarpRows - head_in_tile() * Pipeline::kQueries;
    }

    const ForwardArguments& arguments_;
    const CallArguments& call_ = arguments_.call;
    Shared& shared_;
    const int warp_;
    u32 flags_ = 0;  // Of the current tile.
    u32 query_use_ = 0;
    u32 key_use_ = 0;
    u32 value_use_ = 0;
  };
};

}  // namespace keel::attention::sm90
