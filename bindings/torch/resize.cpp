// The private operator under decode_resized, in python/torchkeel/image/_resize.py.
#include "keel/resize.h"

#include <cstdint>
#include <vector>

#include "base/error.h"
#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

// `crops` has each image's top, left, height, width and flip. `normalization` has three scales and
// then three shifts.
void resize(const std::vector<Tensor>& images, const std::vector<int64_t>& crops,
            const std::vector<double>& normalization, Tensor& batch) {
  constexpr size_t kFields = 5;
  require(crops.size() == kFields * images.size() && normalization.size() == 6,
          "resize: {} images need {} numbers for crops and 6 for normalization, got {} and {}",
          images.size(), kFields * images.size(), crops.size(), normalization.size());
  std::vector<jpeg::Crop> converted;
  converted.reserve(images.size());
  for (const Tensor& image : images) {
    const int64_t* crop = &crops[kFields * converted.size()];
    converted.push_back({view(image), crop[0], crop[1], crop[2], crop[3], crop[4] != 0});
  }
  const auto at = [&](size_t index) { return static_cast<float>(normalization[index]); };
  jpeg::resize(converted, {{at(0), at(1), at(2)}, {at(3), at(4), at(5)}}, view(batch),
               CallScope(batch).context());
}

}  // namespace

KEEL_REGISTER(as_operator<resize>("_resize_into"))

}  // namespace keel::torch_binding
