// Quantising and packing on any GPU. The arguments have been validated, and may be empty.
#pragma once

#include <string>

#include "device/fault.h"
#include "keel/sparse.h"
#include "runtime/call_stream.h"
#include "runtime/device_info.h"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

// Holds for the products too. `rows` and `columns` are the largest extents of the call.
std::optional<std::string> why_not(int64_t rows, int64_t columns,
                                   const runtime::DeviceInfo& device);

void quantize_rows(const TensorView& input, const TensorView& quantized, const TensorView& scale,
                   const Context& context);

void quantize_kept(const TensorView& weight, const PackedWeight& packed, const TensorView& scale,
                   const Context& context);

// How `quantize_as` makes a row from its input.
struct Reading {
  const int* sources = nullptr;  // The input's row for each, if they are not the same.
  RowForm form = RowForm::kWhole;
  const unsigned char* meta = nullptr;
};

void quantize_as(const Reading& reading, const TensorView& input, const TensorView& quantized,
                 const TensorView& scale, const runtime::CallStream& stream);

void compress(const TensorView& weight, const PackedWeight& packed,
              const std::optional<TensorView>& fault, const Context& context);

void decompress(const PackedWeight& packed, const TensorView& weight, const Context& context);

void apply_pattern(const TensorView& weight, const TensorView& meta, const TensorView& output,
                   const Context& context);

void check_width(device::Operator op, const PackedWeight& packed, int64_t columns,
                 const Context& context);

}  // namespace keel::sparse::cuda
