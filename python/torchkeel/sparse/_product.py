"""A layer's product of unquantised rows with a packed weight, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from torchkeel._library import autocast_dtype

from ._functions import decompress, quantize_rows, scaled_linear

_ROW_ALIGNMENT = 16  # Of FP8 rows that the kernels read without a copy.


class StraightThrough(torch.autograd.Function):
    """Differentiates the product as if the input had not been rounded."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        values: Tensor,
        meta: Tensor,
        weight_scale: Tensor,
        dtype: torch.dtype,
        fast_accum: bool,
    ) -> Tensor:
        ctx.save_for_backward(values, meta, weight_scale)
        ctx.in_features = input.shape[-1]
        return product(input, bias, values, meta, weight_scale, dtype, fast_accum)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad_output), None, None, None, None, None


class PartialProduct(torch.autograd.Function):
    """A float32 term of the output, from columns that are rounded as those of the whole row are."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        values: Tensor,
        meta: Tensor,
        weight_scale: Tensor,
        dtype: torch.dtype,
        fast_accum: bool,
        peaks: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(values, meta, weight_scale)
        ctx.in_features, ctx.dtype = input.size(1), dtype
        # With the whole row's greatest magnitude in it, a part of the row gets the row's scale.
        padded = torch.cat([input, peaks.to(input.dtype).expand(-1, _ROW_ALIGNMENT)], 1)
        quantized, scale = quantize_rows(padded)
        operands = quantized[:, : input.size(1)], scale, values, meta, weight_scale, bias
        return scaled_linear(*operands, torch.float32, fast_accum=fast_accum)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad_output.to(ctx.dtype)), None, None, None, None, None, None


def _gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Of the input and the bias."""
    values, meta, weight_scale = ctx.saved_tensors
    grad_input = grad_bias = None
    if ctx.needs_input_grad[0]:
        weight = dequantized(values, meta, weight_scale, ctx.in_features)
        grad_input = grad_output @ weight.to(grad_output.dtype)
    if ctx.needs_input_grad[1]:
        grad_bias = grad_output.sum(0, dtype=torch.float32)
    return grad_input, grad_bias


def product(
    input: Tensor,
    bias: Tensor | None,
    values: Tensor,
    meta: Tensor,
    weight_scale: Tensor,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    quantized, scale = quantize_rows(input)
    return scaled_linear(
        quantized, scale, values, meta, weight_scale, bias, dtype, fast_accum=fast_accum
    )


def dequantized(values: Tensor, meta: Tensor, weight_scale: Tensor, in_features: int) -> Tensor:
    return decompress(values, meta, in_features).float().mul_(weight_scale[:, None])


def output_dtype(input: Tensor) -> torch.dtype:
    return autocast_dtype(input) or input.dtype
