"""Plain attention in float64, and the error against it that a kernel is allowed.

A kernel's error may be twice that of a plain baseline, plus a few ulps of the inputs' scale. The
baseline rounds the operands and results of its matrix products to the dtype under test, and does
the rest in float32. Nothing here shares code with the back ends: modifications are simply called
on tensors that broadcast to [batch, heads, queries, keys].
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchkeel.testing.attention.workloads import MaskMod, ScoreMod
from torchkeel.testing.tolerance import (
    BASELINE_FACTOR,
    ULPS,
    Mismatch,
    distance,
    rms,
    share_of_tolerance,
)

_ByName = dict[str, Tensor]  # A tensor for each field of Results.


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    grad_output: Tensor
    grad_lse: Tensor | None = None


class Results(NamedTuple):
    output: Tensor
    # None from a call that does not return it.
    lse: Tensor | None = None
    grad_query: Tensor | None = None
    grad_key: Tensor | None = None
    grad_value: Tensor | None = None


class Oracle:
    """The exact results for some inputs, and the tolerance of each of their elements.

    `origin` is the (batch, head) at which the inputs start, if they are a slice of larger ones.
    """

    def __init__(
        self,
        inputs: Inputs,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        scale: float | None = None,
        origin: tuple[int, int] = (0, 0),
    ) -> None:
        if scale is None:
            scale = 1 / math.sqrt(inputs.query.shape[-1])
        dtype = inputs.query.dtype
        attention = _PlainAttention(inputs, score_mod, mask_mod, scale, origin)
        baseline, _ = attention.run(torch.float32, products=dtype)
        exact_results, scales = attention.run(torch.float64, products=torch.float64)
        self.exact = Results(**exact_results)

        # A dot product rounds to float32 once for each term, and those errors add as a random walk.
        # The baseline can miss this: with one key, it subtracts a rounded product from itself.
        float32_ulp = torch.finfo(torch.float32).eps
        dot_ulp = float32_ulp * math.sqrt(max(inputs.key.shape[-1], inputs.value.shape[-1]))

        self._tolerances: dict[str, Tensor] = {}
        for name, exact in exact_results.items():
            error, size = distance(baseline[name], exact), scales[name]
            if name == "lse":
                ulps = ULPS * (float32_ulp * exact.nan_to_num(neginf=0).abs() + dot_ulp * size)
                # The rounding of one huge LSE must not excuse an error in another row.
                error = torch.where(error <= ulps, 0, error)
            else:
                ulps = ULPS * (torch.finfo(dtype).eps + dot_ulp) * size
            if not error.isfinite().all():
                raise ValueError(f"Oracle: the baseline's {name} is not finite on these inputs")
            self._tolerances[name] = BASELINE_FACTOR * error.max() + ulps

    def check(self, results: Results) -> float:
        """Returns the largest error as a share of its tolerance. Raises Mismatch above 1."""
        worst, faults = 0.0, []
        for name, actual, exact in zip(Results._fields, results, self.exact, strict=True):
            if actual is None:
                continue
            assert exact is not None
            try:
                worst = max(worst, share_of_tolerance(name, actual, exact, self._tolerances[name]))
            except Mismatch as mismatch:
                faults.append(str(mismatch))
        if faults:
            raise Mismatch("; ".join(faults))
        return worst


class _PlainAttention:
    """Attention and its gradients, from the whole score matrix."""

    def __init__(
        self,
        inputs: Inputs,
        score_mod: ScoreMod | None,
        mask_mod: MaskMod | None,
        scale: float,
        origin: tuple[int, int],
    ) -> None:
        self.inputs, self.score_mod, self.scale = inputs, score_mod, scale
        self.shape = (*inputs.query.shape[:3], inputs.key.shape[2])
        b, h, q, k = (
            torch.arange(start, start + size, device=inputs.query.device)
            for start, size in zip((*origin, 0, 0), self.shape, strict=True)
        )
        self.indices = (
            b.view(-1, 1, 1, 1),
            h.view(1, -1, 1, 1),
            q.view(1, 1, -1, 1),
            k.view(1, 1, 1, -1),
        )
        self.keep = None if mask_mod is None else mask_mod(*self.indices)

    def run(self, dtype: torch.dtype, products: torch.dtype) -> tuple[_ByName, _ByName]:
        """Returns the results, and for each row of them the scale that its inputs give it."""

        def product(left: Tensor, right: Tensor) -> Tensor:
            return (left.to(products).to(dtype) @ right.to(products).to(dtype)).to(products)

        query, key, value, grad_output = (x.detach().to(dtype) for x in self.inputs[:4])
        # The query heads that share a key head are laid end to end, as one head with more rows.
        grouped = (*key.shape[:2], -1)
        query, grad_output = (x.reshape(*grouped, x.shape[-1]) for x in (query, grad_output))

        scores, slopes = self._modify(product(query, key.mT).to(dtype) * self.scale)
        peak = scores.amax(-1, keepdim=True).nan_to_num(nan=math.nan, neginf=0)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        weights /= torch.where(total == 0, 1, total)
        lse = peak + total.log()

        grad_weights = product(grad_output, value.mT).to(dtype)
        grad_weights -= (weights * grad_weights).sum(-1, keepdim=True)
        if self.inputs.grad_lse is not None:
            grad_weights += self.inputs.grad_lse.reshape(*grouped, 1)
        gains = torch.where(weights == 0, 0, weights * slopes)
        grad_scores = gains * grad_weights * self.scale

        rows = self.shape[:3]
        results = {
            "output": product(weights, value).reshape(*rows, -1),
            "lse": lse.reshape(rows),
            "grad_query": product(grad_scores, key).reshape(*rows, -1),
            "grad_key": product(grad_scores.mT, query),
            "grad_value": product(weights.mT, grad_output),
        }
        # Each result is a weighted sum of inputs. Its scale is the size that it would have if its
        # terms were independent, which stays put when they happen to cancel, as with a single key.
        per_gain = abs(self.scale) * rms(grad_output) * rms(value) * math.sqrt(value.shape[-1])
        per_score = abs(self.scale) * rms(query) * rms(key) * math.sqrt(key.shape[-1])
        scales = {
            "output": (_row_norms(weights) * rms(value)).reshape(*rows, 1),
            "lse": per_score,
            "grad_query": (_row_norms(gains) * per_gain * rms(key)).reshape(*rows, 1),
            "grad_key": _row_norms(gains.mT) * per_gain * rms(query),
            "grad_value": _row_norms(weights.mT) * rms(grad_output),
        }
        return results, scales

    def _modify(self, scores: Tensor) -> tuple[Tensor, Tensor | float]:
        """The modified and masked scores, and their derivatives by the raw ones."""
        raw = scores.view(self.shape)
        modified, slopes = raw, None
        if self.score_mod is not None:
            with torch.enable_grad(), _default_dtype(scores.dtype):
                modified = self.score_mod(raw.requires_grad_(), *self.indices)
                modified = modified.to(scores.dtype).expand(self.shape)
                slopes = torch.zeros_like(raw)
                if modified.requires_grad:
                    (slopes,) = torch.autograd.grad(modified, raw, torch.ones_like(raw))
        modified = modified.detach()
        if self.keep is not None:
            modified = torch.where(self.keep, modified, -math.inf)
        return modified.reshape_as(scores), 1.0 if slopes is None else slopes.reshape_as(scores)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Makes a term with no float tensor in it, such as `0.1 * (q - k)`, come out as `dtype`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _row_norms(matrix: Tensor) -> Tensor:
    return matrix.square().sum(-1, keepdim=True).sqrt()
