"""A linear layer for each group of rows, as one layer: a projection of a mixture of experts.

Both kinds take `(input, offsets, bias, sources)`. `offsets` says where each group's rows end, and
`bias` is `[groups, features]`. `sources`, if given, names the row of `input` that each row reads.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from torchkeel._library import define, needs_grad

from ._functions import decompress, quantize_rows, scaled_linear
from ._linear import SparseLinear, wrong_width
from ._operators import sum_rows
from ._product import output_dtype


class GroupedSparseLinear(SparseLinear):
    """Its `out_features` count those of all the groups, whose weights are packed as one."""

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        offsets: Tensor,
        bias: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        if input.ndim != 2 or input.shape[1] != self.in_features:
            raise wrong_width(input, self.in_features)
        weight = self.values, self.meta, self.weight_scale
        bias = None if bias is None else bias.flatten()
        arguments = input, bias, offsets, sources, *weight, output_dtype(input), self.fast_accum
        multiply: Any = _StraightThrough.apply if needs_grad(input, bias) else _product
        output: Tensor = multiply(*arguments)
        return output


def dense_product(
    weights: Tensor, input: Tensor, offsets: Tensor, bias: Tensor | None, sources: Tensor | None
) -> Tensor:
    """For `weights` of `[groups, out_features, in_features]`. It waits for the device."""
    parts = split_groups(input if sources is None else input[sources], offsets)
    biases = [None] * len(parts) if bias is None else bias.unbind()
    return torch.cat(list(map(nn.functional.linear, parts, weights.unbind(), biases)))


def split_groups(rows: Tensor, offsets: Tensor) -> list[Tensor]:
    sizes = [end - start for start, end in itertools.pairwise([0, *offsets.tolist()])]
    return list(torch.split(rows, sizes))


class GroupedLinear(nn.Linear):
    """The dense kind, for calibration and recovery. It shares `weight`.

    Args:
        weight: `[groups, out_features, in_features]`, or with the first two flattened.
        transposed: `weight` is `[groups, in_features, out_features]`.
    """

    def __init__(self, weight: nn.Parameter, *, transposed: bool = False) -> None:
        in_features = weight.shape[1 if transposed else -1]
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, weight.numel() // max(in_features, 1)
        self.weight, self.transposed = weight, transposed
        self.register_parameter("bias", None)

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        offsets: Tensor,
        bias: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        weights = self.weight.mT if self.transposed else self.weight
        weights = weights.reshape(len(offsets), -1, self.in_features)
        return dense_product(weights, input, offsets, bias, sources)


def _product(
    input: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    sources: Tensor | None,
    values: Tensor,
    meta: Tensor,
    weight_scale: Tensor,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    quantized, scale = quantize_rows(input)
    if sources is not None:
        quantized, scale = quantized.index_select(0, sources), scale.index_select(0, sources)
    operands = quantized, scale, values, meta, weight_scale, bias
    return scaled_linear(*operands, dtype, fast_accum=fast_accum, offsets=offsets)


class _StraightThrough(torch.autograd.Function):
    """Differentiates the product as if the input had not been rounded."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
        ctx.save_for_backward(*others[:5])
        ctx.shape = input.shape
        return _product(input, bias, *others)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        offsets, sources, *weight = ctx.saved_tensors
        grad_input = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = _input_gradient(grad_output, offsets, *weight, ctx.shape[1])
            if sources is not None:
                sums = grad_input.new_zeros(ctx.shape, dtype=torch.float32)
                grad_input = sums.index_put((sources,), grad_input.float(), accumulate=True)
        if ctx.needs_input_grad[1]:
            grad_bias = sum_rows(grad_output, offsets)
        return grad_input, grad_bias, *[None] * 7


def _allocate_input_gradient(grad_output: Tensor, *others: Any) -> Tensor:
    return grad_output.new_empty(grad_output.shape[0], others[-1])


def _run_input_gradient(
    grad_output: Tensor, offsets: Tensor, values: Tensor, meta: Tensor, scale: Tensor, width: int
) -> Tensor:
    """It widens one group's weight at a time, and only of the groups that have rows."""
    grad_input = _allocate_input_gradient(grad_output, width)
    weights = decompress(values, meta, width).view(len(offsets), -1, width)
    parts = split_groups(grad_output, offsets), split_groups(grad_input, offsets)
    for weight, scales, rows, result in zip(
        weights, scale.view(len(offsets), -1, 1), *parts, strict=True
    ):
        if len(rows):
            torch.mm(rows, weight.float().mul_(scales).to(rows.dtype), out=result)
    return grad_input


_input_gradient = define(
    "_grouped_input_gradient",
    "(Tensor grad_output, Tensor offsets, Tensor values, Tensor meta, Tensor weight_scale, "
    "SymInt in_features) -> Tensor",
    _allocate_input_gradient,
    _run_input_gradient,
    torch.Tag.cudagraph_unsafe,
)
