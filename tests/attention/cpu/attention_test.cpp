// Both passes against a plain reference in double precision.
#include "keel/attention.h"

#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "attention/cpu/backend.h"
#include "attention/cpu/examples.h"
#include "base/arithmetic.h"
#include "base/closeness.h"
#include "base/each_target.h"

namespace keel::attention::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Options {
  Shape shape{2, 2, 2, 150, 170, 16, 16};
  DType dtype = DType::kFloat32;
  bool scattered = false;
  int threads = 1;
  std::optional<BlockMask> block_mask{};
};

// The output, the LSE, and the gradients of the query, the key and the value.
template <typename T>
using Results = std::array<T, 5>;

class Trial {
 public:
  Trial(Example example, const Options& options) : example_(std::move(example)), options_(options) {
    std::mt19937 random(1);
    for (const HostTensor& tensor : {query_, key_, value_, output_gradient_, lse_gradient_}) {
      tensor.randomise(random);
    }
  }

  Results<HostTensor> run() const {
    const std::vector<TensorView> captures = views_of(example_.captures);
    const Inputs inputs{
        query_.view(),      key_.view(), value_.view(), kScale, {example_.program, captures},
        options_.block_mask};
    const HostTensor residual = per_query(false);
    Results<HostTensor> results{by_query(shape_.value_dim), per_query(false),
                                by_query(shape_.head_dim), by_key(shape_.head_dim),
                                by_key(shape_.value_dim)};
    const auto& [output, lse, query, key, value] = results;
    const Outputs outputs{output.view(), lse.view(), residual.view()};
    Context context;
    context.threads = options_.threads;
    attention::forward(inputs, outputs, context);
    attention::backward(
        inputs, outputs,
        {output_gradient_.view(), lse_gradient_.view(), query.view(), key.view(), value.view()},
        context);
    return results;
  }

  Results<std::vector<double>> reference() const {
    const Results<std::vector<double>> inputs{output_gradient_.values(), lse_gradient_.values(),
                                              query_.values(), key_.values(), value_.values()};
    Results<std::vector<double>> results;
    for (size_t index = 0; index < results.size(); ++index)
      results[index].resize(inputs[index].size());
    for (int64_t row = 0; row < std::ssize(inputs[1]); ++row) add_row(row, inputs, results);
    return results;
  }

 private:
  static constexpr float kScale = 0.25F;

  void add_row(int64_t row, const Results<std::vector<double>>& inputs,
               Results<std::vector<double>>& results) const {
    const auto& [d_output, d_lse, query, key, value] = inputs;
    auto& [output, lse, d_query, d_key, d_value] = results;
    const auto [batches, heads, key_heads, queries, keys, dim, value_dim] = shape_;
    const int64_t first_key = row / queries / (heads / key_heads) * keys;

    std::vector<double> weights(keys, -kInfinity);
    std::vector<double> slopes(keys);
    double max = -kInfinity;
    for (int64_t k = 0; k < keys; ++k) {
      const Pair pair{row / queries / heads, row / queries % heads, row % queries, k};
      if (!example_.keep(pair)) continue;
      double score = 0;
      for (int64_t d = 0; d < dim; ++d)
        score += kScale * query[row * dim + d] * key[(first_key + k) * dim + d];
      weights[k] = example_.score(score, pair);
      slopes[k] = example_.slope(score, pair);
      max = std::max(max, weights[k]);
    }
    lse[row] = max;
    if (max == -kInfinity) return;
    for (double& weight : weights) weight = std::exp(weight - max);
    const double sum = std::reduce(weights.begin(), weights.end());
    lse[row] += std::log(sum);

    std::vector<double> d_weights(keys);
    double mean = 0;
    for (int64_t k = 0; k < keys; ++k) {
      weights[k] /= sum;
      for (int64_t d = 0; d < value_dim; ++d) {
        output[row * value_dim + d] += weights[k] * value[(first_key + k) * value_dim + d];
        d_value[(first_key + k) * value_dim + d] += weights[k] * d_output[row * value_dim + d];
        d_weights[k] += d_output[row * value_dim + d] * value[(first_key + k) * value_dim + d];
      }
      mean += weights[k] * d_weights[k];
    }
    for (int64_t k = 0; k < keys; ++k) {
      const double d_score = kScale * slopes[k] * weights[k] * (d_weights[k] - mean + d_lse[row]);
      for (int64_t d = 0; d < dim; ++d) {
        d_query[row * dim + d] += d_score * key[(first_key + k) * dim + d];
        d_key[(first_key + k) * dim + d] += d_score * query[row * dim + d];
      }
    }
  }

  HostTensor by_query(int64_t dim) const {
    return {options_.dtype, {shape_.batch, shape_.heads, shape_.queries, dim}, options_.scattered};
  }
  HostTensor by_key(int64_t dim) const {
    return {options_.dtype, {shape_.batch, shape_.key_heads, shape_.keys, dim}, options_.scattered};
  }
  HostTensor per_query(bool scattered) const {
    return {DType::kFloat32, {shape_.batch, shape_.heads, shape_.queries}, scattered};
  }

  Example example_;
  Options options_;
  Shape shape_ = options_.shape;
  HostTensor query_ = by_query(shape_.head_dim);
  HostTensor key_ = by_key(shape_.head_dim);
  HostTensor value_ = by_key(shape_.value_dim);
  HostTensor output_gradient_ = by_query(shape_.value_dim);
  HostTensor lse_gradient_ = per_query(options_.scattered);
};

// Relative to a result's largest magnitude. In float32 the error is that of the scores, a few ulps
// of about 16. In 16 bits it is the rounding of the result and of the saved output.
double tolerance_of(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-7;
  return dtype == DType::kFloat16 ? 0x1p-10 : 32 * 0x1p-23;
}

void expect_matches_reference(const Example& example, const Options& options = {}) {
  constexpr Results<const char*> kNames{"output", "lse", "d_query", "d_key", "d_value"};
  const Trial trial(example, options);
  const Results<HostTensor> actual = trial.run();
  const Results<std::vector<double>> expected = trial.reference();
  for (size_t result = 0; result < actual.size(); ++result) {
    const double scale = std::max(1.0, largest_finite_magnitude(expected[result]));
    const double tolerance = scale * tolerance_of(actual[result].view().dtype);
    ASSERT_TRUE(are_near(actual[result].values(), expected[result], tolerance)) << kNames[result];
  }
}

KEEL_ON_EACH_TARGET(CpuAttention);

TEST_P(CpuAttention, NamesTheInstructionSetItRuns) {
  if (GetParam() == HWY_AVX3)
    EXPECT_EQ(vector_level(), "avx512");
  else if (GetParam() == HWY_AVX2)
    EXPECT_EQ(vector_level(), "avx2");
  else
    EXPECT_FALSE(vector_level().starts_with("avx"));
}

TEST_P(CpuAttention, TakesLengthsAroundTheEdgesOfTiles) {
  for (const int64_t queries : {1, 7, 17, 64, 65, 130}) {
    for (const int64_t keys : {1, 5, 63, 128, 131}) {
      SCOPED_TRACE(testing::Message() << queries << " x " << keys);
      expect_matches_reference({}, {.shape = {1, 2, 2, queries, keys, 8, 8}});
      expect_matches_reference(causal_alibi(), {.shape = {1, 2, 2, queries, keys, 8, 8}});
    }
  }
}

TEST_P(CpuAttention, TakesOddDimensionsEachDtypeAndScatteredStrides) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const auto& [dim, value_dim] : {std::pair{1, 3}, {19, 40}, {48, 128}, {64, 1}}) {
      for (const bool scattered : {false, true}) {
        SCOPED_TRACE(testing::Message() << keel::name_of(dtype) << " " << dim << " " << scattered);
        expect_matches_reference(causal_alibi(),
                                 {{2, 2, 1, 70, 67, dim, value_dim}, dtype, scattered});
      }
    }
  }
}

TEST_P(CpuAttention, SumsTheGradientsOfGroupedHeads) {
  expect_matches_reference(causal_alibi(), {.shape = {2, 6, 2, 70, 90, 16, 8}});
}

TEST_P(CpuAttention, WritesEveryResultWhenAnExtentIsZero) {
  for (int64_t Shape::* extent : {&Shape::batch, &Shape::heads, &Shape::queries, &Shape::keys,
                                  &Shape::head_dim, &Shape::value_dim}) {
    for (const int threads : {1, 3}) {
      Shape shape{2, 2, 1, 5, 6, 4, 4};
      shape.*extent = 0;
      expect_matches_reference(dilated(), {.shape = shape, .threads = threads});
    }
  }
}

TEST_P(CpuAttention, AppliesMasks) {
  for (const Example& example : {window(40), dilated(), checkerboard(), documents(2, 330)}) {
    SCOPED_TRACE(example.program);
    expect_matches_reference(example, {.shape = {2, 2, 2, 330, 300, 8, 8}});
  }
}

TEST_P(CpuAttention, DifferentiatesTheModification) { expect_matches_reference(soft_cap()); }

TEST_P(CpuAttention, MaskedPairsLeakNoNan) { expect_matches_reference(nan_where_masked()); }

TEST_P(CpuAttention, FullyMaskedRowsGiveZeros) {
  const Options options{.shape = {1, 1, 1, 200, 30, 8, 8}};
  expect_matches_reference(window(3), options);
  const auto [output, lse, d_query, d_key, d_value] = Trial(window(3), options).run();
  for (int64_t query = 33; query < 200; ++query) {
    EXPECT_EQ(lse.get(query), -kInfinity);
    EXPECT_EQ(output.get(query * 8), 0);
    EXPECT_EQ(d_query.get(query * 8), 0);
  }
}

TEST_P(CpuAttention, TakesHugeNegativeBiases) {
  for (const float huge : {-1e9F, std::numeric_limits<float>::lowest(), -kInfinity}) {
    SCOPED_TRACE(huge);
    // Whole rows, a row's first tile, and a row's last tile.
    expect_matches_reference(bias(150, 170, [huge](int64_t query, int64_t key) {
      return query % 7 == 0 || (query < 64 ? key < 70 : key >= 100) ? huge : 0;
    }));
  }
}

TEST_P(CpuAttention, ANanScoreSpoilsItsRowAlone) {
  const Example example = bias(70, 140, [](int64_t query, int64_t key) {
    if (key < 64) return 0.0F;
    return query == 3 && key == 100 ? std::numeric_limits<float>::quiet_NaN() : -kInfinity;
  });
  const HostTensor output = Trial(example, {.shape = {1, 1, 1, 70, 140, 4, 1}}).run()[0];
  for (int64_t query = 0; query < 70; ++query) EXPECT_EQ(std::isnan(output.get(query)), query == 3);
}

TEST_P(CpuAttention, BlockMaskOverridesTheMaskAtSeveralBlockSizes) {
  for (const auto& [query_block, key_block] : {std::pair{128, 64}, {16, 48}, {100, 7}, {1000, 1}}) {
    SCOPED_TRACE(testing::Message() << query_block << " x " << key_block);
    const int64_t rows = ceil_div(150, query_block);
    const int64_t columns = ceil_div(170, key_block);
    const HostTensor states(DType::kUInt8, {1, 2, rows, columns}, true);
    for (int64_t index = 0; index < states.view().numel(); ++index) {
      states.element<uint8_t>(index) = (index + index / 5) % 3;
    }
    Example example = checkerboard();
    example.keep = [=, mask = example.keep, height = query_block, width = key_block](Pair p) {
      const auto state =
          states.element<BlockState>((p.head * rows + p.query / height) * columns + p.key / width);
      return state == BlockState::kFull || (state == BlockState::kPartial && mask(p));
    };
    expect_matches_reference(example,
                             {.block_mask = BlockMask{states.view(), query_block, key_block}});
  }
}

TEST_P(CpuAttention, ResultsDoNotDependOnTheThreads) {
  for (const Example& example : {Example{}, causal_alibi(), window(70), dilated()}) {
    for (const Shape& shape : {Shape{1, 2, 1, 400, 330, 8, 8}, Shape{3, 3, 3, 130, 130, 8, 8}}) {
      const Results<HostTensor> alone = Trial(example, {.shape = shape}).run();
      for (const int threads : {2, 3, 16}) {
        const Results<HostTensor> shared =
            Trial(example, {.shape = shape, .threads = threads}).run();
        for (size_t result = 0; result < alone.size(); ++result) {
          ASSERT_EQ(shared[result].bytes(), alone[result].bytes()) << threads << " threads";
        }
      }
    }
  }
}

TEST_P(CpuAttention, LeavesTheCallersDenormalsAlone) {
  Trial(causal_alibi(), {}).run();
  const volatile float least = std::numeric_limits<float>::min();
  EXPECT_EQ(std::bit_cast<uint32_t>(least / 2), 0x00400000U);
}

TEST(CpuBackend, DeclinesFloat64AndSaysWhy) {
  Problem problem;
  problem.inputs.query.dtype = DType::kFloat64;
  EXPECT_EQ(why_not(problem), "the dtype must be float32, bfloat16 or float16, got float64");
}

}  // namespace
}  // namespace keel::attention::cpu
