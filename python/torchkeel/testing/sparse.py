"""A scaled product in float64, and the error against it that a kernel is allowed.

A kernel's error may be twice that of `torch._scaled_mm` in the same accumulation mode, plus one
ulp of the output. Errors are compared in units of each element's size, the root of the sum of its
squared terms, so that rows with large scales do not hide the others. Where PyTorch refuses the
case, the error is bounded from the number of terms and the accumulator's width.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchkeel.testing.tolerance import BASELINE_FACTOR, Mismatch, share_of_tolerance

SHORT_ULP = 2.0**-13  # Hopper adds FP8 products in an accumulator of 14 bits.
SHORT_RUN = 256  # The most input features that the accurate mode may sum before moving to float32.
DEVIATIONS = 4  # How far a random walk of rounding errors may stray, in standard deviations.


class Operands(NamedTuple):
    input: Tensor  # [tokens, in_features]
    input_scale: Tensor
    weight: Tensor  # Dense [out_features, in_features]
    weight_scale: Tensor
    bias: Tensor | None = None


def dense_fp8(operands: Operands, out_dtype: torch.dtype, fast_accum: bool) -> Tensor:
    return torch._scaled_mm(
        operands.input,
        operands.weight.t(),
        operands.input_scale.unsqueeze(1),
        operands.weight_scale.unsqueeze(0),
        bias=operands.bias,
        out_dtype=out_dtype,
        use_fast_accum=fast_accum,
    )


class Oracle:
    """The exact output of some operands, or of just the rows in `tokens`."""

    def __init__(self, operands: Operands, tokens: slice = slice(None)) -> None:
        self._operands, self._tokens = operands, tokens
        x, w = operands.input[tokens].double(), operands.weight.double()
        scale = operands.input_scale[tokens].double().outer(operands.weight_scale.double())
        bias = x.new_zeros(()) if operands.bias is None else operands.bias.double()
        self._product = x @ w.T * scale
        self._product_size = (x.square() @ w.square().T).sqrt() * scale.abs()
        self._surplus = (x.sign() @ w.sign().T).abs()  # Terms of one sign beyond the other's.
        self._size = self._product_size.hypot(bias)
        self.exact = self._product + bias

    def check(self, output: Tensor, fast_accum: bool) -> float:
        """The largest error as a share of its tolerance. Raises Mismatch if that is over 1."""
        bound = self._accumulation_bound(fast_accum)
        baseline = self._baseline_error(output.dtype, fast_accum)
        return self._compare(output, bound if baseline is None else BASELINE_FACTOR * baseline)

    def check_against_bound(self, output: Tensor, fast_accum: bool) -> float:
        """The same, whatever PyTorch's error is."""
        return self._compare(output, self._accumulation_bound(fast_accum))

    def _compare(self, output: Tensor, allowance: Tensor) -> float:
        shape = [len(self._operands.input), len(self._operands.weight)]
        if list(output.shape) != shape:
            raise Mismatch(f"the output's shape is {list(output.shape)}, not {shape}")
        format_ = torch.finfo(output.dtype)
        tolerance = allowance + format_.eps * self.exact.abs().clamp(min=format_.tiny)
        _, _, step = self._tokens.indices(shape[0])
        name = "output" if step == 1 else f"output[{self._tokens.start}::{step}]"
        return share_of_tolerance(name, output[self._tokens], self.exact, tolerance)

    def _baseline_error(self, dtype: torch.dtype, fast_accum: bool) -> Tensor | None:
        """PyTorch's largest error, at each element's size. None if it refuses, or is wrong."""
        try:
            output = dense_fp8(self._operands, dtype, fast_accum)
            self.check_against_bound(output, fast_accum)
        except (RuntimeError, ValueError, Mismatch):
            return None
        if output.numel() == 0:
            return None
        # An underflow is large for its element's size, and says nothing about the others.
        underflow = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        errors = ((output[self._tokens].double() - self.exact).abs() - underflow).clamp(min=0)
        return (errors / self._size).nan_to_num(nan=0, posinf=0).max() * self._size

    def _accumulation_bound(self, fast_accum: bool) -> Tensor:
        """Each term loses half an ulp of the sum so far, on average.

        Tensor cores truncate, so the losses of positive and negative terms cancel as a random
        walk, and those of any surplus of one sign add up.
        """
        features = self._operands.input.shape[1]
        losses = self._surplus + DEVIATIONS * math.sqrt(features / 2 + 1)

        def bound(ulp: float, runs: float) -> Tensor:
            partial_sum = self._product.abs() / runs + self._product_size / math.sqrt(runs)
            return ulp / 2 * partial_sum * losses

        in_float32 = bound(torch.finfo(torch.float32).eps, runs=1)
        if not self._has_short_accumulator():
            return in_float32
        return in_float32 + bound(SHORT_ULP, 1 if fast_accum else max(1, features / SHORT_RUN))

    def _has_short_accumulator(self) -> bool:
        return self.exact.is_cuda


def dense_layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
