"""The operators that torch sees: schemas, allocation, fake kernels and derivatives.

They take matrices. Each allocates its results, which keeps torch's own out-of-memory errors, and
has C++ check the arguments and fill them.
"""

from typing import Any

import torch
from torch import Tensor

from torchkeel._library import define, register_as_constant
from torchkeel._native import call, kernel

_NO_FAULT = -1  # Matches include/keel/sparse.h.

_quantize_rows_into = kernel("_quantize_rows_into")
_compress_into = kernel("_compress_into")
_decompress_into = kernel("_decompress_into")
_apply_pattern_into = kernel("_apply_pattern_into")
_quantize_kept_into = kernel("_quantize_kept_into")
_scaled_linear_into = kernel("_scaled_linear_into")


def _allocate_quantized(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = input.shape
    return input.new_empty((rows, columns), dtype=dtype), input.new_empty(rows, dtype=torch.float32)


def run_quantize_rows(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    quantized, scale = _allocate_quantized(input, dtype)
    call(_quantize_rows_into, input, quantized, scale)
    return quantized, scale


def packed_shapes(rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of a weight's values and its meta. As in src/sparse/packing.h."""
    values = rows, (columns + 31) // 32 * 16
    meta = (rows + 63) // 64 * 64, (columns + 127) // 128 * 16
    return values, meta


def _allocate_packed(weight: Tensor, check: bool) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    values, meta = packed_shapes(rows, columns)
    return weight.new_empty(values), weight.new_empty(meta, dtype=torch.uint8)


def run_compress(weight: Tensor, check: bool) -> tuple[Tensor, Tensor]:
    if check and weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "compress: check must be False while a CUDA graph is being captured, since the check "
            "waits for the GPU, got True"
        )
    values, meta = _allocate_packed(weight, check)
    fault = weight.new_empty(1, dtype=torch.int64) if check else None
    call(_compress_into, weight, values, meta, fault)
    if fault is not None and (index := int(fault)) != _NO_FAULT:
        row, column = divmod(index, weight.size(1))
        raise ValueError(
            "compress: weight must be 2:4 sparse, with at most two nonzero values in each group of "
            f"four, got {weight[row, column : column + 4].tolist()} at row {row}, column {column}"
        )
    return values, meta


def _allocate_weight(values: Tensor, meta: Tensor, in_features: int) -> Tensor:
    return values.new_empty((values.size(0), in_features))


def run_decompress(values: Tensor, meta: Tensor, in_features: int) -> Tensor:
    weight = _allocate_weight(values, meta, in_features)
    call(_decompress_into, values, meta, weight)
    return weight


def _allocate_patterned(weight: Tensor, meta: Tensor) -> Tensor:
    return weight.new_empty(weight.shape)


def run_apply_pattern(weight: Tensor, meta: Tensor) -> Tensor:
    output = _allocate_patterned(weight, meta)
    call(_apply_pattern_into, weight, meta.contiguous(), output)
    return output


def run_quantize_kept(weight: Tensor, meta: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The packed values that `meta` has positions for, and their scale. Only for a GPU."""
    rows, columns = weight.shape
    values = weight.new_empty(packed_shapes(rows, columns)[0], dtype=dtype)
    scale = weight.new_empty(rows, dtype=torch.float32)
    call(_quantize_kept_into, weight, meta.contiguous(), values, scale)
    return values, scale


def _allocate_output(
    input: Tensor,
    input_scale: Tensor,
    values: Tensor,
    meta: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    fast_accum: bool,
    out_dtype: torch.dtype,
    offsets: Tensor | None = None,
) -> Tensor:
    features = values.shape[0] if offsets is None else values.shape[0] // max(offsets.numel(), 1)
    return input.new_empty((input.shape[0], features), dtype=out_dtype)


def run_scaled_linear(*arguments: Any) -> Tensor:
    output = _allocate_output(*arguments)
    fast_accum, _, offsets, *_ = (*arguments[6:], None)  # The dispatcher leaves out a default.
    call(_scaled_linear_into, *arguments[:6], offsets, fast_accum, output)
    return output


_ANY_STRIDES = torch.Tag.flexible_layout

quantize_rows = define(
    "quantize_rows",
    "(Tensor input, ScalarType dtype) -> (Tensor quantized, Tensor scale)",
    _allocate_quantized,
    run_quantize_rows,
    _ANY_STRIDES,
)
compress = define(
    "compress",
    "(Tensor weight, bool check) -> (Tensor values, Tensor meta)",
    _allocate_packed,
    run_compress,
    _ANY_STRIDES,
    torch.Tag.cudagraph_unsafe,
)
decompress = define(
    "decompress",
    "(Tensor values, Tensor meta, SymInt in_features) -> Tensor",
    _allocate_weight,
    run_decompress,
    _ANY_STRIDES,
)
apply_pattern = define(
    "_apply_pattern",
    "(Tensor weight, Tensor meta) -> Tensor",
    _allocate_patterned,
    run_apply_pattern,
    _ANY_STRIDES,
)
scaled_linear = define(
    "scaled_linear",
    "(Tensor input, Tensor input_scale, Tensor values, Tensor meta, Tensor weight_scale, "
    "Tensor? bias, bool fast_accum, ScalarType out_dtype, Tensor? offsets=None) -> Tensor",
    _allocate_output,
    run_scaled_linear,
    _ANY_STRIDES,
)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, input_scale, values, _, weight_scale, *_ = inputs
    if input.requires_grad or values.requires_grad:
        raise NotImplementedError(
            "scaled_linear: input and values must not require grad, since they are FP8. "
            "SparseLinear gives the gradient of an unquantised input"
        )
    is_scaled = input_scale.requires_grad or weight_scale.requires_grad
    ctx.save_for_backward(inputs[8], *(inputs[:5] if is_scaled else ()))


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    _, for_input_scale, _, _, for_weight_scale, *for_rest = ctx.needs_input_grad
    offsets, *operands = ctx.saved_tensors
    grad_output = grad_output.float()
    grad_input_scale = grad_weight_scale = None
    if for_input_scale or for_weight_scale:
        input, input_scale, values, meta, weight_scale = operands
        unscaled = input, torch.ones_like(input_scale), values, meta, torch.ones_like(weight_scale)
        grad_scales = grad_output * scaled_linear(*unscaled, None, False, torch.float32, offsets)
        if offsets is not None:
            weight_scale = weight_scale.view(len(offsets), -1)[groups_of(offsets, len(input))]
        grad_input_scale = (grad_scales * weight_scale).sum(1)
        grad_weight_scale = sum_rows(grad_scales * input_scale[:, None], offsets)
    grad_bias = sum_rows(grad_output, offsets) if any(for_rest) else None
    return None, grad_input_scale, None, None, grad_weight_scale, grad_bias, None, None, None


def _save_pattern(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.meta = inputs[1]  # Not saved, since DDP writes every buffer again before each forward pass.


def _differentiate_pattern(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
    return apply_pattern(grad_output, ctx.meta), None


def groups_of(offsets: Tensor, rows: int) -> Tensor:
    """Each row's group. Wrong offsets, which the product reports, give no index outside them."""
    places = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[:-1].contiguous(), places, right=True)


def sum_rows(rows: Tensor, offsets: Tensor | None) -> Tensor:
    """In float32, and one group's sums after another."""
    if offsets is None:
        return rows.sum(0, dtype=torch.float32)
    sums = rows.new_zeros(len(offsets), rows.shape[1], dtype=torch.float32)
    return sums.index_add(0, groups_of(offsets, len(rows)), rows.float()).flatten()


for _operator in (quantize_rows, compress, decompress):
    register_as_constant(_operator)
torch.library.register_autograd(apply_pattern, _differentiate_pattern, setup_context=_save_pattern)
torch.library.register_autograd(scaled_linear, _differentiate, setup_context=_save_operands)
