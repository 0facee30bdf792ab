"""The inputs of the attention cases, and the check of a contender's results on them."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.bench.attention.settings import Settings
from torchkeel.bench.case import Json, Run
from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results, check_learned_gradient
from torchkeel.testing.attention.workloads import Workload
from torchkeel.testing.tolerance import Mismatch, require_finite

HEADS_IN_GROUP = 4  # Of packed sequences: query heads for each key head.
BACKWARD_OPERATIONS = 2.5  # For each of the forward pass's.
_ALL = slice(None)


class Sample(NamedTuple):
    """A part of a problem that is small enough to compute in float64."""

    batch: int
    key_heads: slice
    queries: slice = _ALL
    keys: slice = _ALL
    margin: slice = slice(0)  # Its tokens whose results depend on others outside it.


class Problem:
    """Tensors are `[batch, heads, tokens, dim]`, or packed as `[tokens, heads, dim]`."""

    def __init__(
        self, inputs: Inputs, workload: Workload, samples: list[Sample], pairs: int | None
    ) -> None:
        """`pairs` of a query and a key are kept in all the heads, if their number is known."""
        self.inputs, self.workload, self._samples, self._pairs = inputs, workload, samples, pairs
        # The oracle's kernels load slowly, and that is best done while other cases compile.
        self._oracle(Sample(0, slice(0, 1), slice(1), slice(1)))

    def run(self, attend: Callable[..., Tensor]) -> Run:
        """`attend` takes the query, the key and the value."""
        operands = self.inputs[:3]
        forward = functools.partial(attend, *operands)
        if not self.inputs.query.requires_grad:
            return Run([forward], self.check)

        def backward(output: Tensor) -> tuple[Tensor, ...]:
            leaves = *operands, *self.workload.parameters
            return output, *torch.autograd.grad(output, leaves, self.inputs.grad_output)

        return Run([forward], lambda results: self.check(*results), backward, self._rates)

    def check(self, output: Tensor, *gradients: Tensor) -> Json:
        """The samples must be within the tolerance, and everything must be finite."""
        results, shares = Results(output.detach(), None, *gradients[:3]), []
        for sample, oracle in zip(self._samples, self._oracles, strict=True):
            head = sample.key_heads.start
            try:
                shares.append(oracle.check(self._compared(results, sample, oracle.exact)))
                for learned in zip(gradients[3:], self.workload.parameters, strict=True):
                    score_mod = self.workload.score_mod
                    assert score_mod is not None
                    shares.append(check_learned_gradient(*learned, self.inputs, score_mod, head))
            except Mismatch as mismatch:
                place = f"batch {sample.batch}, key head {head}, token {sample.queries.start or 0}"
                raise Mismatch(f"from {place}: {mismatch}") from None
        for name, result in results._asdict().items():
            if result is not None:
                require_finite(name, result)
        return {"share_of_tolerance": max(shares)}

    @functools.cached_property
    def _oracles(self) -> list[Oracle]:
        return list(map(self._oracle, self._samples))

    def _oracle(self, sample: Sample) -> Oracle:
        inputs = Inputs(*self._cut(self.inputs, sample))
        # With more keys than queries, the mask is aligned to the bottom right.
        shift, mask = inputs.key.size(2) - inputs.query.size(2), self.workload.mask_mod
        aligned = None if mask is None else lambda b, h, q, k: mask(b, h, q + shift, k)
        origin = sample.batch, sample.key_heads.start
        return Oracle(inputs, self.workload.score_mod, aligned, origin=origin)

    def _cut(self, tensors: Inputs | Results, sample: Sample) -> list[Any]:
        def cut(name: str, x: Tensor) -> Tensor:
            x = x if x.dim() == 4 else x.transpose(0, 1).unsqueeze(0)
            groups = torch.unflatten(x[sample.batch], 0, (self.inputs.key.size(1), -1))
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

    def _rates(self, entry: Json) -> Json:
        if self._pairs is None:
            return {}
        operations = 2 * self._pairs * (self.inputs.key.size(-1) + self.inputs.value.size(-1))
        return {
            "forward_tflops": operations / entry["forward_ms"] / 1e9,
            "backward_tflops": BACKWARD_OPERATIONS * operations / entry["backward_ms"] / 1e9,
        }


class Dense(Problem):
    """The first head of the first sequence is sampled, and the last of the last."""

    def __init__(
        self, settings: Settings, workload: str, value_dim: int | None = None, trains: bool = True
    ) -> None:
        self.settings = settings
        batch, heads, length = rows = settings.batch, settings.heads, settings.length
        widths = [settings.head_dim] * 2 + [value_dim or settings.head_dim] * 2
        inputs = settings.random_inputs(*((*rows, width) for width in widths), trains=trains)
        samples = [Sample(0, slice(0, 1)), Sample(batch - 1, slice(heads - 1, heads))]
        if workload == "sliding_window":  # A sequence may be too long, but its two ends will do.
            reach, span = workloads.SLIDING_WINDOW, min(length, 4 * workloads.SLIDING_WINDOW)
            first, last = slice(0, span), slice(length - span, length)
            margin = reach if span < length else 0
            samples[0] = Sample(*samples[0][:2], first, first, slice(span - margin, span))
            samples[1] = Sample(*samples[1][:2], last, last, slice(margin))
        pairs = {"no_mask": length**2, "causal": length * (length + 1) // 2}.get(workload)
        made = _workload(workload, *rows, settings.device)
        super().__init__(inputs, made, samples, pairs and batch * heads * pairs)


class Packed(Problem):
    """Causal sequences end to end. The first, the middle one and the last are sampled."""

    def __init__(
        self, settings: Settings, lengths: Sequence[int], keys: int = 0, group: int = HEADS_IN_GROUP
    ) -> None:
        """With a number of `keys` for every sequence they are a cache's, and nothing is trained."""
        key_lengths = [keys] * len(lengths) if keys else lengths
        starts = [[0, *itertools.accumulate(each)] for each in (lengths, key_lengths)]
        self.query_starts, self.key_starts, self.key_lengths = (
            torch.tensor(x, dtype=torch.int32, device=settings.device)
            for x in (*starts, key_lengths)
        )
        self.longest = max(lengths), max(key_lengths)
        key_heads = -(-settings.heads // group)
        query = starts[0][-1], key_heads * group, settings.head_dim
        key = starts[1][-1], key_heads, settings.head_dim

        def sample(sequence: int, key_head: int) -> Sample:
            is_small = lengths[sequence] * key_lengths[sequence] * query[1] < 2**24
            heads = slice(0, key_heads) if is_small else slice(key_head, key_head + 1)
            return Sample(0, heads, *(slice(*each[sequence : sequence + 2]) for each in starts))

        chosen = {0: 0, len(lengths) // 2: key_heads // 2, len(lengths) - 1: key_heads - 1}
        super().__init__(
            settings.random_inputs(query, key, key, query, trains=not keys),
            Workload("causal", mask_mod=workloads.causal),
            list(itertools.starmap(sample, chosen.items())),
            pairs=query[1] * sum(n * (n + 1) // 2 for n in lengths),
        )

    def pages(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and the values as shuffled `[pages, size, key_heads, dim]`, and their table."""
        keys, values = (x.view(-1, size, *x.shape[1:]) for x in self.inputs[1:3])
        order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0))
        order = order.to(keys.device)
        return keys[order], values[order], order.argsort().view(len(self.key_lengths), -1).int()

    @property
    def sources(self) -> list[Tensor]:
        """What a copy reads, to compare bandwidths."""
        return [self.inputs.key]


@functools.cache
def _workload(name: str, batch: int, heads: int, length: int, device: str) -> Workload:
    """Cached, so that what was compiled for a workload's captured tensors is used again."""
    if name == "packed_documents":
        mask_mod = workloads.causal_documents(random_documents(batch, length, length // 8, device))
        return Workload(name, mask_mod=mask_mod, mask_reads_batch=True)
    if name == "learned_relative_bias":
        table = torch.randn(heads, 2 * length - 1, generator=torch.Generator().manual_seed(0))
        table = table.to(device).requires_grad_()
        return Workload(
            name, lambda x, b, h, q, k: x + table[h, q - k + (length - 1)], parameters=(table,)
        )
    if name == "captured_alibi":
        slopes = 2.0 ** -torch.arange(1, 1 + heads, device=device)
        return Workload(name, lambda x, b, h, q, k: x - slopes[h] * (q - k), workloads.causal)
    others = (
        Workload("no_mask"),
        Workload("causal_alibi", workloads.alibi, workloads.causal),
        Workload("sliding_window", mask_mod=workloads.sliding_window),
    )
    known = {w.name: w for w in workloads.WORKLOADS + others}[name.removesuffix("_score")]
    if known.mask_mod and name.endswith("_score"):
        return Workload(name, workloads.score_form(known.mask_mod))
    return known


def random_documents(batch: int, length: int, mean_length: int, device: str) -> Tensor:
    """Each token's document, `[batch, length]`. Any token is as likely to start one as another."""
    chance = torch.rand(batch, length, generator=torch.Generator().manual_seed(0))
    return (chance * mean_length < 1).cumsum(1, dtype=torch.int32).to(device)


def exponential_lengths(tokens: int, mean: int) -> list[int]:
    """Seeded lengths of packed sequences. The last one is cut to fit."""
    generator, lengths = random.Random(0), []
    while tokens > 0:
        lengths.append(min(tokens, math.ceil(generator.expovariate(1 / mean))))
        tokens -= lengths[-1]
    return lengths
