#include <algorithm>
#include <cstddef>

#include "base/cpu/work.h"
#include "base/dtype.h"
#include "sparse/cpu/backend.h"
#include "sparse/cpu/kernels.h"

namespace keel::sparse::cpu {

void quantize_rows(const TensorView& input, const TensorView& quantized, const TensorView& scale,
                   const Context& context) {
  constexpr int64_t kTaskElements = 1 << 15;  // Less is not worth waking a thread for.
  const Kernels& kernels = best_kernels();
  const int64_t columns = input.sizes[1];
  const int64_t row_bytes = columns == 0 ? 0 : input.strides[0] * size_of(input.dtype);
  const int64_t task_rows = ceil_div(kTaskElements, std::max<int64_t>(columns, 1));
  parallel_for_parts(context, input.sizes[0], task_rows, [&](Range rows, int /*worker*/) {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const TensorRows line = single_row(static_cast<std::byte*>(input.data) + row * row_bytes,
                                         input.dtype, columns, input.strides[1]);
      static_cast<float*>(scale.data)[row] = kernels.quantize_row(
          line, quantized.dtype, static_cast<uint8_t*>(quantized.data) + row * columns);
    }
  });
}

}  // namespace keel::sparse::cpu
