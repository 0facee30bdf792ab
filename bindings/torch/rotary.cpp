// The private operator behind python/torchkeel/flash_attn/_rotation.py.
#include "keel/rotary.h"

#include <cstdint>
#include <optional>

#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

void rotate_into(Tensor& output, const Tensor& x, const Tensor& cos, const Tensor& sin,
                 const MaybeTensor& offsets, const MaybeTensor& cu_seq, int64_t offset,
                 std::optional<int64_t> turned_heads, bool interleaved, bool advances,
                 bool conjugate) {
  rotary::rotate({.x = view(x),
                  .cos = view(cos),
                  .sin = view(sin),
                  .offset = offset,
                  .offsets = view(offsets),
                  .cu_seq = view(cu_seq),
                  .turned_heads = turned_heads,
                  .interleaved = interleaved,
                  .conjugate = conjugate,
                  .advances = advances},
                 view(output), CallScope(output).context());
}

}  // namespace

KEEL_REGISTER(as_operator<rotate_into>("_rotate_into"))

}  // namespace keel::torch_binding
