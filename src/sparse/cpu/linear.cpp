// Widens the input once, then shares blocks of the weight's rows among the threads. No sum is split
// between threads, so the result does not depend on their number.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "base/cpu/buffer.h"
#include "base/cpu/per_worker.h"
#include "base/cpu/work.h"
#include "base/dtype.h"
#include "base/fault.h"
#include "base/parallel.h"
#include "sparse/cpu/backend.h"
#include "sparse/cpu/kernels.h"

namespace keel::sparse::cpu {
namespace {

// Up to here, shuffling the inputs of each row costs less than storing the row decoded.
constexpr int kFewTokens = 12;

// Tokens that share one decoding of the weight. Their sums must stay in the level-2 cache.
constexpr int kBatchTokens = 4 * kPanelTokens;

struct BatchScratch {
  DecodedSlab slab;
  std::array<float, kBatchTokens * kBlockRows> sums;
};

// Of one group's tokens, and its rows of the weight.
class Product {
 public:
  Product(const Linear& linear, const PackedRows& weight, int64_t group, Range tokens,
          const TensorView& output, const Context& context)
      : linear_(linear),
        output_(output),
        context_(context),
        weight_(weight),
        tokens_(tokens),
        rows_{group * output.sizes[1], output.sizes[1]},
        weight_scale_(as_floats(linear.weight_scale)),
        bias_(linear.bias ? as_floats(*linear.bias) : std::vector<float>(rows_.count, -0.0F)) {}

  void run() const {
    if (tokens_.count <= kFewTokens) {
      run_few(static_cast<int>(tokens_.count));
    } else {
      run_many(tokens_.count);
    }
  }

 private:
  void run_few(int tokens) const {
    const int64_t columns = 2 * weight_.kept();
    Buffer<uint16_t> input(tokens * columns);
    input.fill(0);
    for (int token = 0; token < tokens; ++token) {
      for (int64_t column = 0; column < linear_.input.sizes[1]; ++column) {
        input[token * columns + column] = std::bit_cast<uint32_t>(input_at(token, column)) >> 16;
      }
    }

    PerWorker<Buffer<uint8_t>> scratch(context_);
    const int64_t bytes = kGatheredRows * weight_.slabs() * kSlabRowBytes;
    parallel_for(context_, blocks(), [&](int64_t index, int worker) {
      const RowBlock rows = block(index);
      std::array<float, kFewTokens * kBlockRows> sums;
      kernels_.multiply_few(rows, input.data(), tokens, scratch.get(worker, bytes).data(),
                            sums.data());
      for (int token = 0; token < tokens; ++token) {
        finish(rows, token, &sums[token * kBlockRows], 1);
      }
    });
  }

  void run_many(int64_t tokens) const {
    // A weight of few blocks still has work for every thread if they take different batches.
    const int64_t batches = ceil_div(tokens, kBatchTokens);
    const int64_t together = std::clamp<int64_t>(4 * thread_count(context_) / blocks(), 1, batches);
    const int64_t round_tokens = std::min(together * kBatchTokens, round_up(tokens, kPanelTokens));
    const int64_t columns = weight_.slabs() * kSlabColumns;
    const Buffer<float> panels(round_tokens * columns);
    PerWorker<BatchScratch> scratches(context_);

    for (int64_t first = 0; first < tokens; first += round_tokens) {
      const int64_t count = std::min(round_tokens, tokens - first);
      fill_panels(first, count, panels.data());
      const int64_t tasks = ceil_div(count, kBatchTokens) * blocks();
      parallel_for(context_, tasks, [&](int64_t task, int worker) {
        const RowBlock rows = block(task % blocks());
        const auto [start, batch] = part_of(count, kBatchTokens, task / blocks());
        auto& [slab, sums] = scratches.get(worker);
        kernels_.multiply_many(rows, panels.data() + start * columns, static_cast<int>(batch), slab,
                               sums.data());
        for (int token = 0; token < batch; ++token) {
          const int lane = token % kPanelTokens;
          finish(rows, first + start + token, &sums[(token - lane) * kBlockRows + lane],
                 kPanelTokens);
        }
      });
    }
  }

  std::vector<float> as_floats(const TensorView& vector) const {
    std::vector<float> floats(rows_.count);
    const int64_t stride = vector.strides[0];
    auto* first =
        static_cast<std::byte*>(vector.data) + rows_.first * stride * size_of(vector.dtype);
    kernels_.read_rows(single_row(first, vector.dtype, rows_.count, stride), 1, {floats.data()});
    return floats;
  }

  int64_t blocks() const { return ceil_div(rows_.count, kBlockRows); }

  RowBlock block(int64_t index) const {
    const Range rows = part_of(rows_.count, kBlockRows, index);
    return {weight_, rows_.first + rows.first, static_cast<int>(rows.count)};
  }

  float input_at(int64_t token, int64_t column) const {
    const TensorView& input = linear_.input;
    const int64_t offset = (tokens_.first + token) * input.strides[0] + column * input.strides[1];
    return input_values_[static_cast<const uint8_t*>(input.data)[offset]];
  }

  void fill_panels(int64_t first_token, int64_t tokens, float* panels) const {
    const int64_t slabs = weight_.slabs();
    parallel_for(context_, ceil_div(tokens, kPanelTokens) * slabs, [&](int64_t task, int) {
      const auto [token, width] = part_of(tokens, kPanelTokens, task / slabs);
      const auto [column, height] = part_of(linear_.input.sizes[1], kSlabColumns, task % slabs);
      float* part = panels + task * kSlabColumns * kPanelTokens;
      std::fill_n(part, kSlabColumns * kPanelTokens, 0.0F);
      for (int64_t t = 0; t < width; ++t) {
        for (int64_t c = 0; c < height; ++c) {
          part[c * kPanelTokens + t] = input_at(first_token + token + t, column + c);
        }
      }
    });
  }

  // Scales one token's sums, which lie `stride` apart, adds the bias and writes them out.
  void finish(const RowBlock& block, int64_t token, const float* sums, int stride) const {
    const int64_t first_feature = block.first - rows_.first;
    token += tokens_.first;
    const TensorView& scales = linear_.input_scale;
    const float input_scale = static_cast<const float*>(scales.data)[token * scales.strides[0]];
    std::array<float, kBlockRows> line;
    for (int row = 0; row < block.rows; ++row) {
      const int64_t feature = first_feature + row;
      line[row] = sums[row * stride] * weight_scale_[feature] * input_scale + bias_[feature];
    }
    const int64_t offset = (token * rows_.count + first_feature) * size_of(output_.dtype);
    std::byte* target = static_cast<std::byte*>(output_.data) + offset;
    kernels_.write_rows({line.data()}, 1, single_row(target, output_.dtype, block.rows, 1));
  }

  const Kernels& kernels_ = best_kernels();
  const Linear& linear_;
  const TensorView& output_;
  const Context& context_;
  const float* input_values_ = float8_format(linear_.input.dtype).values.data();
  const PackedRows& weight_;
  Range tokens_;
  Range rows_;
  std::vector<float> weight_scale_;
  std::vector<float> bias_;  // Without one, -0, which changes no sum.
};

std::vector<Range> groups_of(const Linear& linear) {
  const int64_t tokens = linear.input.sizes[0];
  if (!linear.offsets) return {{0, tokens}};
  const TensorView& offsets = *linear.offsets;
  std::vector<Range> groups;
  for (int64_t group = 0; group < offsets.sizes[0]; ++group) {
    const int64_t start = groups.empty() ? 0 : groups.back().end();
    const int64_t end = static_cast<const int32_t*>(offsets.data)[group * offsets.strides[0]];
    if (end < (group + 1 == offsets.sizes[0] ? tokens : start) || end > tokens) {
      throw_fault({device::Operator::kScaledLinear, device::FaultKind::kGroupEnd, end,
                   static_cast<unsigned>(tokens)});
    }
    groups.push_back({start, end - start});
  }
  return groups;
}

}  // namespace

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context) {
  if (output.numel() == 0) return;
  const PackedRows weight(linear.weight);
  for (int64_t group = 0; const Range tokens : groups_of(linear)) {
    if (tokens.count > 0) Product(linear, weight, group, tokens, output, context).run();
    ++group;
  }
}

}  // namespace keel::sparse::cpu
