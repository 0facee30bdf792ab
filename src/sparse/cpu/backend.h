// Sparse linear layers on the CPU. The arguments have been validated, and may be empty.
#pragma once

#include "device/fault.h"
#include "keel/sparse.h"

namespace keel::sparse::cpu {

void quantize_rows(const TensorView& input, const TensorView& quantized, const TensorView& scale,
                   const Context& context);

void compress(const TensorView& weight, const PackedWeight& packed,
              const std::optional<TensorView>& fault, const Context& context);

void check_width(device::Operator op, const PackedWeight& packed, int64_t columns,
                 const Context& context);

void decompress(const PackedWeight& packed, const TensorView& weight, const Context& context);

void apply_pattern(const TensorView& weight, const TensorView& meta, const TensorView& output,
                   const Context& context);

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context);

}  // namespace keel::sparse::cpu
