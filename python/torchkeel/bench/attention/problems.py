"""The inputs of the attention cases, and the check of a contender's results on them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel.bench.attention.layers import Layer
from torchkeel.bench.attention.samples import Sample, SampledOracle
from torchkeel.bench.case import Json, Run
from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.oracle import Inputs
from torchkeel.testing.attention.workloads import Workload
from torchkeel.testing.tolerance import Mismatch, rms

Attend = Callable[..., Tensor]
BACKWARD_OPERATIONS = 2.5  # For each of the forward pass's.
WINDOW = 256
_WORKLOADS = {
    "no_mask": Workload("no_mask"),
    "causal_alibi": Workload("causal_alibi", workloads.alibi, workloads.causal),
    "sliding_window": Workload("window", mask_mod=lambda b, h, q, k: (k <= q) & (q - k < WINDOW)),
    **{each.name: each for each in workloads.WORKLOADS},
}


@functools.cache
def workload_of(layer: Layer) -> tuple[Workload, list[Tensor]]:
    """With what it learns. Cached, so that what was compiled for its tensors is used again."""
    name, (batch, heads, length) = layer.workload, layer[:3]
    if name == "packed_documents":
        documents = random_documents(batch, length, length // 8, layer.device)
        return Workload(name, mask_mod=workloads.causal_documents(documents)), []
    if name == "learned_relative_bias":
        table = torch.randn(heads, 2 * length - 1, generator=torch.Generator().manual_seed(0))
        table = table.to(layer.device).requires_grad_()
        return Workload(name, lambda x, b, h, q, k: x + table[h, q - k + (length - 1)]), [table]
    if name == "captured_alibi":
        slopes = 2.0 ** -torch.arange(1, 1 + heads, device=layer.device)
        return Workload(name, lambda x, b, h, q, k: x - slopes[h] * (q - k), workloads.causal), []
    known = _WORKLOADS[name.removesuffix("_score")]
    if known.mask_mod and name.endswith("_score"):
        return Workload(name, workloads.score_form(known.mask_mod)), []
    return known, []


def mask_shape(layer: Layer) -> tuple[int, int]:
    """The batch and the heads of its block mask. With 1, one serves them all."""
    batch = layer.batch if layer.workload == "packed_documents" else 1
    return batch, layer.heads if workload_of(layer)[0].mask_reads_head else 1


def random_documents(batch: int, length: int, mean_length: int, device: str) -> Tensor:
    """Each token's document, `[batch, length]`. Any token is as likely to start one as another."""
    chance = torch.rand(batch, length, generator=torch.Generator().manual_seed(0))
    return (chance * mean_length < 1).cumsum(1, dtype=torch.int32).to(device)


class Problem:
    def __init__(self, layer: Layer, inputs: Inputs, samples: list[Sample], pairs: int) -> None:
        """`pairs` of a query and a key are kept for each head, or 0 if that is not known."""
        self.layer, self.inputs, (self.workload, learned) = layer, inputs, workload_of(layer)
        self.operations = 2 * pairs * layer.heads * (layer.head_dim + inputs.value.size(-1))
        self._oracle = SampledOracle(inputs, self.workload, samples, *learned)

    def run(self, attend: Attend, *rest: Any, by_token: bool = False, **options: Any) -> Run:
        """`attend` takes the three operands first. With `by_token`, it has tokens before heads."""

        def view(x: Tensor) -> Tensor:
            return x.transpose(1, 2) if by_token else x

        def backward(output: Tensor) -> tuple[Tensor, ...]:
            output, leaves = view(output), self._oracle.leaves
            return output, *torch.autograd.grad(output, leaves, self.inputs.grad_output)

        forward = functools.partial(attend, *map(view, self.inputs[:3]), *rest, **options)
        if self.layer.trains:
            return Run([forward], lambda results: self.check(*results), backward, self.rates)
        return Run([forward], lambda output: self.check(view(output)), figures=self.rates)

    def check(self, output: Tensor, *gradients: Tensor) -> Json:
        return {"share_of_tolerance": self._oracle.check(output, *gradients)}

    def rates(self, entry: Json) -> Json:
        work = self.operations / 1e9
        if not self.layer.trains or not work:
            return {"tflops": work / entry["milliseconds"] or None}
        backward = BACKWARD_OPERATIONS * work / entry["backward_ms"]
        return {"forward_tflops": work / entry["forward_ms"], "backward_tflops": backward}


class Dense(Problem):
    """The first key head of the first sequence is sampled, and the last of the last."""

    def __init__(self, layer: Layer) -> None:
        batch, heads, length = layer.batch, layer.key_heads or layer.heads, layer.length
        self.is_causal = layer.workload == "causal"
        samples = [Sample(0, slice(0, 1)), Sample(batch - 1, slice(heads - 1, heads))]
        if layer.workload == "sliding_window" and length > 4 * WINDOW:  # Its two ends will do.
            first, last = slice(0, 4 * WINDOW), slice(length - 4 * WINDOW, length)
            samples[0] = Sample(*samples[0][:2], first, first, slice(-WINDOW, None))
            samples[1] = Sample(*samples[1][:2], last, last, slice(WINDOW))
        pairs = {"no_mask": length * (layer.keys or length), "causal": length * (length + 1) // 2}
        kept = batch * pairs.get(layer.workload, 0)
        super().__init__(layer, layer.random_inputs(), samples, kept)

    def as_flash_attn(self, attend: Attend) -> Run:
        deterministic = self.layer.deterministic
        return self.run(attend, by_token=True, causal=self.is_causal, deterministic=deterministic)

    def as_sdpa(self, attend: Attend) -> Run:
        def check(results: Sequence[Tensor]) -> Json:
            """Each library drops other weights, but that moves a result by a known amount."""
            undropped, expected = plain.once(), (dropout / (1 - dropout)) ** 0.5
            for actual, whole in zip(results[::3], undropped[::3], strict=True):
                moved = (rms((actual - whole).float()) / rms(whole.float())).item()
                if not 0.8 < moved / expected < 1.25:
                    raise Mismatch(f"dropout moved a result by {moved:.2f}, not {expected:.2f}")
            return plain.check(undropped)

        options: Json = {"is_causal": self.is_causal, "enable_gqa": bool(self.layer.key_heads)}
        plain, dropout = self.run(attend, **options), self.layer.dropout
        if not dropout:
            return plain
        return self.run(attend, **options, dropout_p=dropout)._replace(check=check)


class Packed(Problem):
    """Causal sequences end to end. The first, the middle one and the last are sampled."""

    def __init__(self, layer: Layer, lengths: Sequence[int], in_float8: bool = False) -> None:
        """With the layer's `keys` in every sequence they are a cache's, and nothing is trained.

        With a `value_dim`, the values are the keys' first features.
        """
        key_lengths = [layer.keys] * len(lengths) if layer.keys else lengths
        starts = [[0, *itertools.accumulate(each)] for each in (lengths, key_lengths)]
        self.query_starts, self.key_starts, self.key_lengths = (
            torch.tensor(x, dtype=torch.int32, device=layer.device) for x in (*starts, key_lengths)
        )
        self.longest = max(lengths), max(key_lengths)
        self.packing = self.query_starts, self.key_starts, *self.longest
        layer = layer._replace(batch=1, workload="causal", layout="packed", trains=not layer.keys)
        inputs = layer._replace(length=starts[0][-1], keys=starts[1][-1]).random_inputs()
        if in_float8:  # They are rounded to what it holds exactly.
            for x in inputs[1:3]:
                x.copy_(x.to(torch.float8_e4m3fn))
        if layer.value_dim:
            inputs = inputs._replace(value=inputs.key[..., : layer.value_dim])
        self.sources, key_heads = [inputs.key], inputs.key.size(1)  # What a copy reads.

        def sample(sequence: int, key_head: int) -> Sample:
            is_small = lengths[sequence] * key_lengths[sequence] * layer.heads < 2**24
            heads = slice(0, key_heads) if is_small else slice(key_head, key_head + 1)
            return Sample(0, heads, *(slice(*each[sequence : sequence + 2]) for each in starts))

        chosen = {0: 0, len(lengths) // 2: key_heads // 2, len(lengths) - 1: key_heads - 1}
        pairs = sum(n * (layer.keys or n) - n * (n - 1) // 2 for n in lengths)
        super().__init__(layer, inputs, list(itertools.starmap(sample, chosen.items())), pairs)

    def pages(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and the values as shuffled `[pages, size, key_heads, dim]`, and their table."""
        keys, values = (x.view(-1, size, *x.shape[1:]) for x in self.inputs[1:3])
        order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0))
        order = order.to(keys.device)
        return keys[order], values[order], order.argsort().view(len(self.key_lengths), -1).int()
