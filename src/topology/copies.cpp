#include "topology/copies.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

namespace keel::topology {
namespace {

constexpr size_t kPatternWords = 1 << 18;  // 2 MiB, which is hundreds of an IOMMU's pages.
constexpr size_t kPatternBytes = kPatternWords * sizeof(uint64_t);

// More than a GPU's L2 holds, and enough in all that the wait's few microseconds do not show.
constexpr size_t kTimedBytes = size_t{128} << 20;
constexpr int kQueuedCopies = 4;
constexpr int kBandwidthRounds = 3;
constexpr size_t kLatencyBytes = 8;
constexpr int kLatencyRounds = 51;

// No two words are alike, so one that lands in the wrong place shows.
std::vector<uint64_t> pattern_from(uint64_t seed) {
  std::vector<uint64_t> words(kPatternWords);
  for (uint64_t& word : words) word = ++seed * 0x9e3779b97f4a7c15;
  return words;
}

template <class Work>
double median_seconds(int rounds, Work work) {
  work();  // The first copy on a path sets it up.
  std::vector<std::chrono::duration<double>> times(rounds);
  for (auto& time : times) {
    const auto start = std::chrono::steady_clock::now();
    work();
    time = std::chrono::steady_clock::now() - start;
  }
  std::ranges::sort(times);
  return times[rounds / 2].count();
}

}  // namespace

std::optional<std::string> find_damage(Gpu& source, Gpu& destination) {
  const Memory from = source.allocate(kPatternBytes);
  const Memory to = destination.allocate(kPatternBytes);
  uint64_t seed = 0;
  for (Gpu* copier : {&source, &destination}) {
    // The destination starts as something else, so a copy that is dropped shows too.
    const std::vector<uint64_t> sent = pattern_from(seed += kPatternWords);
    std::vector<uint64_t> arrived = pattern_from(seed += kPatternWords);
    source.copy(from.get(), sent.data(), kPatternBytes, 1);
    destination.copy(to.get(), arrived.data(), kPatternBytes, 1);
    copier->copy(to.get(), from.get(), kPatternBytes, 1);
    destination.copy(arrived.data(), to.get(), kPatternBytes, 1);

    size_t wrong = 0;
    for (size_t i = 0; i < kPatternWords; ++i) wrong += sent[i] != arrived[i];
    if (wrong != 0) return fmt::format("{} of {} words arrived wrong", wrong, kPatternWords);
  }
  return std::nullopt;
}

void time_copies(Gpu* source, Gpu* destination, Transfer& transfer) {
  Gpu& copier = source != nullptr ? *source : *destination;
  const auto allocate_on = [&](Gpu* gpu) {
    return gpu != nullptr ? gpu->allocate(kTimedBytes) : copier.allocate_pinned(kTimedBytes);
  };
  const Memory from = allocate_on(source);
  const Memory to = allocate_on(destination);
  const double seconds = median_seconds(
      kBandwidthRounds, [&] { copier.copy(to.get(), from.get(), kTimedBytes, kQueuedCopies); });
  transfer.bytes_per_second = kTimedBytes * kQueuedCopies / seconds;
  transfer.latency_seconds =
      median_seconds(kLatencyRounds, [&] { copier.copy(to.get(), from.get(), kLatencyBytes, 1); });
}

}  // namespace keel::topology
