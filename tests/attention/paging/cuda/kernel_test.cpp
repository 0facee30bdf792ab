// The GPU's append with no GPU: its plans, its compilation, and its results when the host runs it.
// They are compared with the CPU's, which the Python tests compare with plain indexing.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "attention/paging/cuda/backend.h"
#include "attention/paging/layout.h"
#include "base/calls.h"
#include "base/fault.h"
#include "base/host_tensor.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"
// It goes after the host's headers, and before the kernel's.
#include "device/host_cuda.h"
// The kernel.
#include "attention/paging/cuda/kernels/append.cuh"

namespace keel::attention::paging::cuda {
namespace {

using testing::ElementsAre;

constexpr int kBatch = 4;
constexpr int kColumns = 10;
constexpr int kPageSize = 5;
constexpr int kPages = kBatch * kColumns;
constexpr int kHeads = 2;

struct Format {
  DType dtype = DType::kFloat32;
  int64_t head_dim = 384;  // With the values', a tile is 8 tokens.
  int64_t value_dim = 128;
  bool scattered = false;
};

// Four sequences that have all their pages, in a shuffled order. Equal arguments give equal bytes.
class Example {
 public:
  // `leading` is the new tokens' shape without its last dimension.
  explicit Example(const std::vector<int64_t>& leading, const Format& format = {})
      : format_(format),
        key_(floats(leading, format.head_dim)),
        value_(floats(leading, format.value_dim)),
        key_pages_(floats({kPages, kHeads, kPageSize}, format.head_dim)),
        value_pages_(floats({kPages, kHeads, kPageSize}, format.value_dim)),
        lengths_(DType::kInt32, {kBatch}, format.scattered),
        table_(DType::kInt32, {kBatch, kColumns}, format.scattered),
        is_shared_(DType::kBool, {kPages}, format.scattered) {
    std::mt19937 random(0);
    key_.randomise(random);
    value_.randomise(random);
    const std::array initial_lengths{3, 0, 10, 7};
    for (int sequence = 0; sequence < kBatch; ++sequence)
      length(sequence) = initial_lengths[sequence];
    for (int entry = 0; entry < kPages; ++entry) {
      table_.element<int>(entry) = entry * 7 % kPages;
      is_shared(entry) = 0;
    }
  }

  template <class Index>
  void pack(const std::vector<Index>& cu_seq) {
    cu_seq_ = HostTensor::of(sizeof(Index) == 4 ? DType::kInt32 : DType::kInt64, cu_seq);
  }
  void choose(int sequence) { sequence_ = sequence; }

  int& length(int sequence) const { return lengths_.element<int>(sequence); }
  int& page(int sequence, int column) const {
    return table_.element<int>(sequence * kColumns + column);
  }
  uint8_t& is_shared(int page) const { return is_shared_.element<uint8_t>(page); }
  void release(int sequence) const {
    length(sequence) = 0;
    for (int column = 0; column < kColumns; ++column) page(sequence, column) = kNoPage;
  }

  std::vector<int> lengths() const { return {length(0), length(1), length(2), length(3)}; }
  bool has_pages_of(const Example& other) const {
    return key_pages_.bytes() == other.key_pages_.bytes() &&
           value_pages_.bytes() == other.value_pages_.bytes();
  }

  Append layout() const { return lay_out(tokens(), cache()); }

  // Both return the message of the first fault.
  std::string run_on_cpu() const {
    return error_of([&] { append(tokens(), cache(), {}); });
  }

  std::string run_kernel() const {
    const Plan plan = plan_append(layout());
    std::vector<unsigned> stored_tiles(kBatch);
    const KernelArguments arguments{
        layout(), plan.tile_tokens, plan.counts_tiles ? stored_tiles.data() : nullptr, {}};
    std::optional<Fault> first;
    const auto report = [&](const Fault& fault) { first = first.value_or(fault); };
    host_cuda::launch(plan.blocks, kBlockThreads, [&] {
      const int unit_bytes = arguments.append.unit_bytes;
      if (unit_bytes == 2) append_tile<uint16_t>(arguments, report);
      if (unit_bytes == 4) append_tile<uint32_t>(arguments, report);
      if (unit_bytes == kWidestUnit) append_tile<uint4>(arguments, report);
    });
    return first ? describe(*first) : "no error";
  }

 private:
  HostTensor floats(std::vector<int64_t> sizes, int64_t width) const {
    sizes.push_back(width);
    return {format_.dtype, sizes, format_.scattered};
  }

  NewTokens tokens() const {
    return {key_.view(), value_.view(), cu_seq_ ? std::optional(cu_seq_->view()) : std::nullopt,
            sequence_};
  }

  PagedCache cache() const {
    return {key_pages_.view(), value_pages_.view(), lengths_.view(), table_.view(),
            is_shared_.view()};
  }

  Format format_;
  HostTensor key_, value_, key_pages_, value_pages_, lengths_, table_, is_shared_;
  std::optional<HostTensor> cu_seq_;
  std::optional<int64_t> sequence_;
};

Example packed(const std::vector<long long>& cu_seq, const Format& format = {}) {
  Example example({48, kHeads}, format);
  example.pack(cu_seq);
  return example;
}

// Returns the new lengths.
std::vector<int> expect_as_on_cpu(const auto& make) {
  const Example gpu = make();
  const Example cpu = make();
  EXPECT_EQ(gpu.run_kernel(), "no error");
  EXPECT_EQ(cpu.run_on_cpu(), "no error");
  EXPECT_TRUE(gpu.has_pages_of(cpu));
  EXPECT_EQ(gpu.lengths(), cpu.lengths());
  return gpu.lengths();
}

// Returns the lengths that the kernel leaves.
std::vector<int> expect_fault(const Example& example, const std::string& words) {
  const std::string message = example.run_on_cpu();  // Which changes nothing.
  EXPECT_THAT(message, testing::EndsWith(words));
  EXPECT_EQ(example.run_kernel(), message);
  return example.lengths();
}

TEST(AppendKernel, PackedTokensGoWhereTheCpuPutsThem) {
  const std::array<Format, 4> formats{{{},
                                       {.scattered = true},
                                       {.dtype = DType::kBFloat16, .head_dim = 17, .value_dim = 3},
                                       {.dtype = DType::kFloat16, .head_dim = 8, .value_dim = 8}}};
  for (const Format& format : formats) {
    EXPECT_THAT(expect_as_on_cpu([&] { return packed({0, 1, 1, 41, 45}, format); }),
                ElementsAre(4, 0, 50, 11));
  }
}

TEST(AppendKernel, BoundariesMayLieAnywhereInATile) {
  for (int first = 0; first <= 9; ++first) {
    const auto make = [&] {
      Example example({32, kHeads});
      example.pack<int>({0, first, first + 8, 23, 32});
      return example;
    };
    EXPECT_THAT(expect_as_on_cpu(make), ElementsAre(3 + first, 8, 25 - first, 16));
  }
}

TEST(AppendKernel, ABatchSkipsItsIdleSequences) {
  for (const int tokens : {1, 8, 17}) {
    const auto make = [&] {
      Example example({kBatch, kHeads, tokens});
      example.release(2);
      return example;
    };
    EXPECT_THAT(expect_as_on_cpu(make), ElementsAre(3 + tokens, tokens, 0, 7 + tokens));
  }
}

TEST(AppendKernel, OneSequenceGrowsAlone) {
  const auto make = [] {
    Example example({1, kHeads, 20});
    example.choose(3);
    return example;
  };
  EXPECT_THAT(expect_as_on_cpu(make), ElementsAre(3, 0, 10, 27));
}

TEST(AppendKernel, ASequenceWithAFaultInAnyTileKeepsItsLength) {
  const auto expect_kept = [](const auto& spoil, const std::string& words) {
    const Example example = packed({0, 1, 2, 32, 33});
    spoil(example);
    const int length = example.length(2);
    EXPECT_THAT(expect_fault(example, words), ElementsAre(4, 1, length, 8));
  };
  expect_kept([](auto& x) { x.page(2, 4) = kNoPage; }, "too few pages for sequence 2");
  expect_kept([](auto& x) { x.length(2) = 21; }, "too few pages for sequence 2");
  expect_kept([](auto& x) { x.release(2); }, "too few pages for sequence 2");
  expect_kept([](auto& x) { x.page(2, 2) = kPages; }, "got 40");
  expect_kept([](auto& x) { x.page(2, 7) = -2; }, "got -2");
  expect_kept([](auto& x) { x.is_shared(x.page(2, 3)) = 1; }, "share, got page 1");
  expect_kept([](auto& x) { x.length(2) = -1; }, "got -1");
  expect_kept([](auto& x) { x.length(2) = 51; }, "got 51");
}

TEST(AppendKernel, ASharedPageIsNotWritten) {
  const Example example({kBatch, kHeads, 1});
  for (int page = 0; page < kPages; ++page) example.is_shared(page) = 1;
  expect_fault(example, "share, got page 0");
  EXPECT_TRUE(example.has_pages_of(Example({kBatch, kHeads, 1})));
}

TEST(AppendKernel, WrongBoundariesAreFaults) {
  constexpr long long kHuge = std::numeric_limits<long long>::max();
  expect_fault(packed({1, 2, 3, 4, 5}), "got 1");
  expect_fault(packed({0, 40, 8, 16, 24}), "got 8");
  expect_fault(packed({0, 1, 2, 3, 49}), "got 49");
  expect_fault(packed({0, -kHuge, kHuge, 3, 4}), fmt::format("got {}", -kHuge));
}

TEST(AppendKernel, AStepOfGenerationNeedsNoCounters) {
  const Plan step = plan_append(Example({kBatch, kHeads, 1}).layout());
  EXPECT_EQ(step.blocks, kBatch);
  EXPECT_FALSE(step.counts_tiles);
  EXPECT_EQ(plan_append(packed({0, 0, 0, 0, 48}).layout()).blocks, 48 / 8 + kBatch);
}

TEST(AppendKernel, CompilesForOldAndNewGpus) {
  jit::expect_no_spills(append_source(kWidestUnit, cards::kH100));
  jit::expect_no_spills(quantizing_source({DType::kBFloat16, DType::kFloat8E4M3}, cards::kA100));
  jit::spread_over_cards(std::array{2, 4}, [](int unit_bytes, const runtime::DeviceInfo& card) {
    jit::expect_compiles(append_source(unit_bytes, card));
  });
}

}  // namespace
}  // namespace keel::attention::paging::cuda
