// Packed and paged sequences in tensors of their exact size, where the sanitizers see any overstep.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "attention/cpu/examples.h"
#include "base/calls.h"
#include "base/each_target.h"
#include "keel/attention.h"

namespace keel::attention::cpu {
namespace {

constexpr int64_t kHeads = 2;
constexpr int64_t kDim = 20;
constexpr int64_t kQueries = 210;
constexpr int64_t kKeys = 252;
constexpr int64_t kReach = 30;

// The last boundary of the keys is their last row, and that of the queries is not.
const std::vector<int64_t> kQueryStarts{0, 70, 70, 71, 205};
const std::vector<int64_t> kKeyStarts{0, 77, 84, 112, 252};

// Both passes on one key head, with every result poisoned beforehand.
struct TwoPasses {
  TwoPasses() {
    std::mt19937 random(0);  // NOLINT(cert-msc51-cpp)
    for (const HostTensor& tensor : {query, key, value, grad_output}) tensor.randomise(random);
    context.threads = 3;
  }

  static HostTensor rows(int64_t heads, int64_t tokens) {
    return {DType::kFloat32, {1, heads, tokens, kDim}};
  }

  Outputs outputs() const { return {output.view(), lse.view(), residual.view()}; }

  void run(const Inputs& inputs) const {
    attention::forward(inputs, outputs(), context);
    attention::backward(inputs, outputs(),
                        {.output = grad_output.view(),
                         .lse = std::nullopt,
                         .query = grad_query.view(),
                         .key = grad_key.view(),
                         .value = grad_value.view()},
                        context);
  }

  Inputs dense() const { return {query.view(), key.view(), value.view(), 0.25F, {}, std::nullopt}; }

  Inputs packed() const {
    Inputs inputs = dense();
    inputs.packing = {.query_starts = query_starts.view(),
                      .key_starts = key_starts.view(),
                      .window = {kReach, 0}};
    return inputs;
  }

  HostTensor query_starts = HostTensor::of(DType::kInt64, kQueryStarts);
  HostTensor key_starts = HostTensor::of(DType::kInt64, kKeyStarts);
  HostTensor query = rows(kHeads, kQueries);
  HostTensor key = rows(1, kKeys);
  HostTensor value = rows(1, kKeys);
  HostTensor grad_output = rows(kHeads, kQueries);
  HostTensor output = rows(kHeads, kQueries);
  HostTensor lse{DType::kFloat32, {1, kHeads, kQueries}};
  HostTensor residual{DType::kFloat32, {1, kHeads, kQueries}};
  HostTensor grad_query = rows(kHeads, kQueries);
  HostTensor grad_key = rows(1, kKeys);
  HostTensor grad_value = rows(1, kKeys);
  Context context;
};

// The pairs of the packed call, as a table over one long sequence.
HostTensor pairs_kept() {
  HostTensor kept(DType::kUInt8, {kQueries, kKeys});
  for (int64_t index = 0; index < kQueries * kKeys; ++index) kept.set(index, 0);
  for (size_t end = 1; end < kQueryStarts.size(); ++end) {
    for (int64_t query = kQueryStarts[end - 1]; query < kQueryStarts[end]; ++query) {
      const int64_t own = query + kKeyStarts[end] - kQueryStarts[end];
      for (int64_t key = std::max(own - kReach, kKeyStarts[end - 1]); key <= own; ++key) {
        kept.set(query * kKeys + key, 1);
      }
    }
  }
  return kept;
}

KEEL_ON_EACH_TARGET(CpuSequences);

TEST_P(CpuSequences, PackedOnesMatchAMaskOverOneLongSequence) {
  const TwoPasses packed;
  packed.run(packed.packed());

  const TwoPasses masked;
  const HostTensor kept = pairs_kept();
  const std::string program = after_leaves("load int 0 3 4\ncast bool 7\nreturn 0 8\n");
  Inputs inputs = masked.dense();
  inputs.modification = {program, {&kept.view(), 1}};
  masked.run(inputs);

  for (const auto result :
       {&TwoPasses::output, &TwoPasses::grad_query, &TwoPasses::grad_key, &TwoPasses::grad_value}) {
    const std::vector<double> wanted = (masked.*result).values();
    for (int64_t index = 0; index < std::ssize(wanted); ++index) {
      // Only the order of the sums differs.
      ASSERT_NEAR((packed.*result).get(index), wanted[index], 1e-5) << index;
    }
  }
}

TEST_P(CpuSequences, PagesGiveTheBitsOfPackedKeys) {
  const TwoPasses packed;
  packed.run(packed.packed());

  // Every boundary of the keys is a multiple of the page size, so the same memory is a pool.
  constexpr int64_t kPageSize = 7;
  constexpr int64_t kColumns = 20;
  const HostTensor table(DType::kInt64, {std::ssize(kKeyStarts) - 1, kColumns});
  for (int64_t index = 0; index < table.view().numel(); ++index) {
    table.element<int64_t>(index) = kKeyStarts[index / kColumns] / kPageSize + index % kColumns;
  }
  const TwoPasses paged;
  Inputs inputs = paged.dense();
  inputs.packing = {.query_starts = paged.query_starts.view(),
                    .key_starts = paged.key_starts.view(),
                    .page_table = table.view(),
                    .window = {kReach, 0}};
  for (TensorView* pool : {&inputs.key, &inputs.value}) {
    *pool = contiguous_view(pool->data, pool->dtype, {kKeys / kPageSize, 1, kPageSize, kDim});
  }
  attention::forward(inputs, paged.outputs(), paged.context);
  EXPECT_EQ(paged.output.bytes(), packed.output.bytes());
  EXPECT_EQ(paged.lse.bytes(), packed.lse.bytes());
}

}  // namespace
}  // namespace keel::attention::cpu
