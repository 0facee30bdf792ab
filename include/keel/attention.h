// Programmable attention: softmax(score_mod(scale * Q K^T)) V over the pairs that a mask keeps.
//
// Wrong arguments throw std::invalid_argument. Outputs are allocated by the caller.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::attention {

// A score modification and a mask, with the tensors that they read.
struct Modification {
  std::string_view program;  // See docs/internals/attention-compiler.md. Empty for none.
  std::span<const TensorView> captures;
  // The numbers of the floating-point captures that `backward` differentiates by, ascending.
  std::span<const int64_t> trainable{};
};

enum class BlockState : uint8_t {
  kEmpty = 0,    // No pair is kept, whatever the mask says.
  kPartial = 1,  // The mask decides.
  kFull = 2,     // Every pair is kept, whatever the mask says.
};

struct BlockMask {
  // uint8 BlockState, [batch or 1, heads or 1, query blocks, key blocks].
  TensorView states;
  int64_t query_block = 0;
  int64_t key_block = 0;
};

// Zeroes softmax weights at random and scales the rest by 1 / (1 - probability). Which ones is a
// function of the seed and the pair alone, the same on every device. The LSE is not affected.
struct Dropout {
  double probability = 0;
  TensorView seed;  // Contiguous int64 [2], on the call's device. Only the low 32 bits count.
};

// How many keys a query sees before and after its own, or -1 for all. It is aligned to the bottom
// right: the last query's own key is the last key. {-1, 0} is causal.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

// Float8 keys and values stand for their product with these. Each is float32, of shape [],
// [key_heads] or [sequences, key_heads], and is 1 if it is left out.
struct CacheScales {
  std::optional<TensorView> key{};
  std::optional<TensorView> value{};
};

// Sequences of many lengths that lie end to end in a batch of one, and attend only within
// themselves. A modification sees a sequence's number as the batch, and positions within it.
// The tensors are int32 or int64, on the call's device.
struct Packing {
  // [sequences + 1]: 0, then the end of each sequence. Queries after the last end have no keys.
  TensorView query_starts;
  // The same for the keys. With a page table and `key_lengths` it may be left out.
  std::optional<TensorView> key_starts{};
  std::optional<TensorView> key_lengths{};  // [sequences]: how many of each one's keys count.
  // [sequences, pages of a sequence]. The key and the value are then [pages, key_heads, page_size,
  // dimension], and there is no backward pass. Page -1 has been evicted: its keys are masked.
  std::optional<TensorView> page_table{};
  Window window{};
  CacheScales scales{};  // Packed keys and values may be float8. There is then no backward pass.
};

enum class ExpectedBackward : uint8_t { kNone, kDefault, kDeterministic };

// To share keys and values among the batch, give them a batch stride of 0.
struct Inputs {
  TensorView query;  // [batch, heads, queries, head_dim]
  TensorView key;    // [batch, key_heads, keys, head_dim]
  TensorView value;  // [batch, key_heads, keys, value_dim]
  float scale = 1;
  Modification modification;
  std::optional<BlockMask> block_mask;
  std::optional<Dropout> dropout{};
  std::optional<Packing> packing{};  // Not with a block mask.
  // What will follow `forward`, so that a GPU can compile both at once. It changes no result.
  ExpectedBackward expected_backward = ExpectedBackward::kNone;
  // Lets `forward` multiply in 8 bits where a back end can. There is then no backward pass.
  bool eight_bit = false;
};

// A fully masked row has a zero output, an LSE of -inf and a zero residual.
struct Outputs {
  TensorView output;  // [batch, heads, queries, value_dim]
  TensorView lse;     // Contiguous float32 [batch, heads, queries]; the natural logarithm.
  // Like `lse`: what rounding it to float32 lost. The backward pass needs it when scores are large,
  // as in a row that is -1e9 throughout.
  TensorView lse_residual;
  // Like `lse`: each row's greatest modified score, or -inf. `backward` does not read it.
  std::optional<TensorView> max_scores{};
};

struct Gradients {
  TensorView output;              // Read.
  std::optional<TensorView> lse;  // Read; float32.
  TensorView query;               // Written, like the two below.
  TensorView key;
  TensorView value;
  // One for each of Modification::trainable: contiguous float32, of its capture's shape. They are
  // added to, so the caller zeroes them.
  std::span<const TensorView> captures{};
  // Whether every run must give the same bits, which can cost time.
  bool deterministic = false;
};

void forward(const Inputs& inputs, const Outputs& outputs, const Context& context);

void backward(const Inputs& inputs, const Outputs& saved, const Gradients& gradients,
              const Context& context);

// Writes the exact state of each block under `mask` into `blocks.states`, which is contiguous. As
// in PyTorch, a block that overhangs either length is never full.
void classify_blocks(const Modification& mask, int64_t queries, int64_t keys,
                     const BlockMask& blocks, const Context& context);

struct Explanation {
  // "sm80", "sm90", "sm90/8bit", or "cpu" and its vector level, as in "cpu/avx2".
  std::string backend;
  std::string program;  // After simplification, for people to read.
  // Whether `forward` runs the kernels of keel/decode.h. It never does when asked for `max_scores`.
  bool decodes = false;
};

// What `forward` would run. Launches nothing.
Explanation explain(const Inputs& inputs);

}  // namespace keel::attention
