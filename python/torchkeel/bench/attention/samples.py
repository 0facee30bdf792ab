"""The oracle for a call that is too large to compute in float64, which checks samples of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.bench.checks import require_finite, share_beside_baseline
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results
from torchkeel.testing.attention.workloads import Workload
from torchkeel.testing.tolerance import Mismatch, rms

_ALL = slice(None)


class Sample(NamedTuple):
    batch: int
    key_heads: slice
    queries: slice = _ALL
    keys: slice = _ALL
    margin: slice = slice(0)  # Its tokens whose results depend on others outside it.


class SampledOracle:
    """Tensors are `[batch, heads, tokens, dim]`, or packed as `[tokens, heads, dim]`."""

    def __init__(
        self, inputs: Inputs, workload: Workload, samples: Sequence[Sample], *learned: Tensor
    ) -> None:
        """A tensor that the workload has `learned` has a row for each head."""
        self._inputs, self._workload, self._samples = inputs, workload, samples
        self.leaves = *inputs[:3], *learned
        # Its kernels load slowly on a GPU. This loads them before anybody waits for a check.
        self._oracle(Sample(0, slice(0, 1), slice(1), slice(1)))

    def check(self, output: Tensor, *gradients: Tensor) -> float:
        """As `Oracle.check` in the samples. Everything else must be finite."""
        results, shares = Results(output.detach(), None, *gradients[:3]), []
        for sample, oracle in zip(self._samples, self._oracles, strict=True):
            head = sample.key_heads.start
            try:
                shares.append(oracle.check(self._compared(results, sample, oracle.exact)))
                shares += [self._check_learned(actual[head], head) for actual in gradients[3:]]
            except Mismatch as mismatch:
                place = f"batch {sample.batch}, key head {head}, token {sample.queries.start or 0}"
                raise Mismatch(f"from {place}: {mismatch}") from None
        for name, result in results._asdict().items():
            if result is not None:
                require_finite(name, result)
        return max(shares)

    @functools.cached_property
    def _oracles(self) -> list[Oracle]:
        return list(map(self._oracle, self._samples))

    def _oracle(self, sample: Sample) -> Oracle:
        inputs = Inputs(*self._cut(self._inputs, sample))
        # With more keys than queries, the mask is aligned to the bottom right.
        shift, mask = inputs.key.size(2) - inputs.query.size(2), self._workload.mask_mod
        aligned = None if mask is None else lambda b, h, q, k: mask(b, h, q + shift, k)
        origin = sample.batch, sample.key_heads.start
        return Oracle(inputs, self._workload.score_mod, aligned, origin=origin)

    def _cut(self, tensors: Inputs | Results, sample: Sample) -> list[Any]:
        def cut(name: str, x: Tensor) -> Tensor:
            x = x if x.dim() == 4 else x.transpose(0, 1).unsqueeze(0)
            groups = torch.unflatten(x[sample.batch], 0, (self._inputs.key.size(1), -1))
            tokens = sample.keys if name.endswith(("key", "value")) else sample.queries
            return groups[sample.key_heads, :, tokens].flatten(0, 1).unsqueeze(0)

        return [x if x is None else cut(name, x) for name, x in tensors._asdict().items()]

    def _compared(self, results: Results, sample: Sample, exact: Results) -> Results:
        """The sample's results, with the oracle's own in its margin."""
        parts: list[Any] = [x if x is None else x.double() for x in self._cut(results, sample)]
        for part, known in zip(parts, exact, strict=True):
            if part is not None and known is not None:
                part[:, :, sample.margin] = known[:, :, sample.margin]
        return Results(*parts)

    def _check_learned(self, actual: Tensor, head: int) -> float:
        """Its gradient is summed over the batch. Nothing may be masked."""
        score_mod: Any = self._workload.score_mod
        dtype, (batch, _, length, width) = self._inputs.query.dtype, self._inputs.query.shape
        positions = torch.arange(length, device=actual.device)

        def gradient(b: int, wide: torch.dtype, products: torch.dtype) -> Tensor:
            q, k, v, grad_output = (x[b, head].detach().to(products) for x in self._inputs[:4])
            scores = (q @ k.mT).to(wide) / math.sqrt(width)
            weights = score_mod(scores, b, head, positions[:, None], positions).softmax(-1)
            found = torch.autograd.grad(weights.to(products) @ v, self.leaves[3], grad_output)
            return found[0][head].double()

        exact, baseline = (
            torch.stack([gradient(b, *dtypes) for b in range(batch)]).sum(0)
            for dtypes in ((torch.float64, torch.float64), (torch.float32, dtype))
        )
        # The sum of a diagonal rounds to float32 once for each term, as a dot product does.
        ulp = (torch.finfo(dtype).eps + torch.finfo(torch.float32).eps * length**0.5) * rms(exact)
        return share_beside_baseline("a learned tensor's gradient", actual, exact, baseline, ulp)
