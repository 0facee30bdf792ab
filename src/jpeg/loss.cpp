#include "jpeg/loss.h"

#include <fmt/format.h>

#include <algorithm>

namespace keel::jpeg {

std::string cut_off_cause(File file) {
  const size_t zeros = trailing_zeros(file);
  if (zeros > kTrustedZeros) {
    return fmt::format("it is cut off: it has only zeros after {} bytes", file.size() - zeros);
  }
  return fmt::format("it is cut off: it ends after {} bytes, before the end of the image",
                     file.size());
}

void refuse_loss(std::string_view cause) {
  throw BadFile(fmt::format("{} (partial=True returns what is left)", cause));
}

size_t trailing_zeros(File bytes) {
  const auto last = std::find_if(bytes.rbegin(), bytes.rend(), [](int byte) { return byte != 0; });
  return last - bytes.rbegin();
}

File without_zero_fill(File file) {
  return file.first(std::min(file.size(), file.size() - trailing_zeros(file) + kTrustedZeros));
}

bool zeros_are_flat(const Scan& scan) {
  constexpr int kEndOfBlockSymbol = 0;
  return std::ranges::all_of(scan.components, [](const ScanComponent& component) {
    return component.ac.symbols.front() == kEndOfBlockSymbol;
  });
}

size_t find_hole(File data) {
  constexpr size_t kStep = 256;
  for (size_t end = kStep; end <= data.size(); end += kStep) {
    const size_t zeros = trailing_zeros(data.first(end));
    if (zeros >= kStep) return end - zeros;
  }
  return data.size();
}

}  // namespace keel::jpeg
