#include "jpeg/loss.h"

#include <fmt/format.h>

#include <algorithm>

#include "jpeg/header.h"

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

}  // namespace keel::jpeg
