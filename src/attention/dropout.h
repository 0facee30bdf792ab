// Which pairs dropout keeps. Shared by the host and the GPU kernels, so it uses no standard header.
//
// A thread of a Hopper kernel holds pairs whose queries, and whose keys, lie 8 apart. One draw of
// Philox4x32-7 decides four such pairs, in the forward pass and in the transposed backward pass.
#pragma once

#ifdef __CUDACC__
#define KEEL_INLINE __device__ inline
#else
#define KEEL_INLINE inline
#endif

namespace keel::attention {

// The distance between the two queries of a draw, and between its two keys.
inline constexpr unsigned kDrawStep = 8;

struct DropoutRule {
  unsigned threshold;  // A pair is kept if its word is at least this.
  float scale;         // Of the kept weights. It is 0 if the probability rounds to 1.
};

// The low halves of Dropout::seed.
struct DropoutSeed {
  unsigned first;
  unsigned second;
};

struct Draw {
  unsigned words[4];  // NOLINT(modernize-avoid-c-arrays)
};

// Given a constant factor, NVRTC would multiply in 64 bits, which takes twice the instructions.
KEEL_INLINE unsigned long long multiply_wide(unsigned a, unsigned b) {
#ifdef __CUDACC__
  unsigned long long product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return static_cast<unsigned long long>(a) * b;
#endif
}

// The draw that decides this pair.
KEEL_INLINE Draw draw_for(DropoutSeed seed, unsigned batch, unsigned head, unsigned query,
                          unsigned key) {
  constexpr int kRounds = 7;
  Draw state{{query & ~kDrawStep, key & ~kDrawStep, head, batch}};
  for (int round = 0; round < kRounds; ++round) {
    const unsigned long long a = multiply_wide(state.words[0], 0xD2511F53U);
    const unsigned long long b = multiply_wide(state.words[2], 0xCD9E8D57U);
    state = {
        {static_cast<unsigned>(b >> 32) ^ state.words[1] ^ seed.first, static_cast<unsigned>(b),
         static_cast<unsigned>(a >> 32) ^ state.words[3] ^ seed.second, static_cast<unsigned>(a)}};
    seed = {seed.first + 0x9E3779B9U, seed.second + 0xBB67AE85U};
  }
  return state;
}

// The pair's word in its draw.
constexpr int word_of(unsigned query, unsigned key) {
  return ((query & kDrawStep) != 0 ? 2 : 0) + ((key & kDrawStep) != 0 ? 1 : 0);
}

}  // namespace keel::attention

#undef KEEL_INLINE
