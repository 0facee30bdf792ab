// Words that thread blocks send each other through L2, with no fence and no counter.
//
// A word is a float whose last bit is a stamp, which changes each time that its place is used
// again. A reader loads it until the stamp is the one that it expects. Rounds alternate between two
// buffers: whoever writes round n + 2 has read round n + 1 from every block of its group, and those
// had all read round n before they wrote that.
#pragma once

#include "device/basics.cuh"

namespace keel::rnn::cuda::resident {

using namespace device;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 words[kCount];
};

class Mail {
 public:
  KEEL_DEVICE Mail(u32* all, int group, int groups, int words)
      : first_(all + i64{group} * words), buffer_words_(groups * words) {}

  KEEL_DEVICE void next_round() { ++round_; }

  template <int kCount>
  KEEL_DEVICE void send(int index, Words<kCount> message) const {
    u32* w = message.words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) w[i] = (w[i] & ~1U) | stamp();
    const u32* to = buffer() + index;
    if constexpr (kCount == 4) {
      asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]),
                   "r"(w[1]), "r"(w[2]), "r"(w[3]));
    } else if constexpr (kCount == 2) {
      asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
    } else {
      asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(w[0]));
    }
  }

  // Calls `use(i, message)` for each i below kMessages in order, with the one at `index + i *
  // kStride`, but for the last unless it `has_last`. The stamps are cleared.
  template <int kMessages, int kCount, int kStride, class Use>
  KEEL_DEVICE void receive(int index, bool has_last, Use use) const {
    constexpr int kInFlight = 32 / kCount;  // As many as there are registers for.
    const u32* from = buffer() + index;
#pragma unroll
    for (int first = 0; first < kMessages; first += kInFlight) {
      const auto each = [&](auto visit) {
#pragma unroll
        for (int i = first; i < first + kInFlight && i < kMessages; ++i) {
          if (i + 1 < kMessages || has_last) visit(i, i - first);
        }
      };
      Words<kCount> messages[kInFlight];
      u32 stale = 0;
      do {
        each([&](int i, int place) { messages[place] = load<kCount>(from + i * kStride); });
        stale = 0;
        each([&](int, int place) {
#pragma unroll
          for (const u32 word : messages[place].words) stale |= word ^ stamp();
        });
      } while ((stale & 1) != 0);
      each([&](int i, int place) {
#pragma unroll
        for (u32& word : messages[place].words) word &= ~1U;
        use(i, messages[place]);
      });
    }
  }

 private:
  KEEL_DEVICE u32 stamp() const { return ~round_ / 2 % 2; }
  KEEL_DEVICE const u32* buffer() const { return first_ + round_ % 2 * buffer_words_; }

  template <int kCount>
  KEEL_DEVICE static Words<kCount> load(const u32* from) {
    Words<kCount> message;
    u32* w = message.words;
    if constexpr (kCount == 4) {
      asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(from));
    } else if constexpr (kCount == 2) {
      asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];"
                   : "=r"(w[0]), "=r"(w[1])
                   : "l"(from));
    } else {
      asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from));
    }
    return message;
  }

  u32* first_;
  u32 buffer_words_;
  u32 round_ = 0;
};

}  // namespace keel::rnn::cuda::resident
