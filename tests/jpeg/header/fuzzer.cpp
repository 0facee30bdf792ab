// libFuzzer's target: the parser against libjpeg-turbo, then the CPU back end. Run `make fuzz`.
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "jpeg/header/agreement.h"
#include "jpeg/header/examples.h"

// Seeds the corpus, in the working directory.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  std::filesystem::create_directories("corpus");
  int count = 0;
  for (const std::string& file : keel::jpeg::examples::assortment()) {
    std::ofstream("corpus/seed-" + std::to_string(count++), std::ios::binary) << file;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace keel::jpeg;
  const File file(data, size);
  if (const auto disagreement = disagreement_with_libjpeg(file)) {
    std::fprintf(stderr, "%s\n", disagreement->c_str());
    std::abort();
  }

  Options options;
  options.mode = static_cast<Mode>(size % 3);
  options.apply_exif_orientation = true;
  options.partial = size % 2 == 0;
  options.limits = kSmallLimits;
  std::vector<uint8_t> image;
  const auto allocate = [&](size_t /*index*/, const Shape& shape) {
    image.resize(shape.bytes());
    return image.data();
  };
  decode({&file, 1}, options, allocate, {});
  return 0;
}
