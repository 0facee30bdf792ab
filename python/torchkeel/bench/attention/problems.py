"""The inputs of the attention cases, and the check of a contender's results on them."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchkeel.bench.attention.layers import Layer
from torchkeel.bench.attention.settings import Settings
from torchkeel.bench.case import Json, Run
from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.oracle import Inputs
from torchkeel.testing.attention.samples import Sample, SampledOracle
from torchkeel.testing.attention.workloads import Workload
from torchkeel.testing.tolerance import Mismatch

HEADS_IN_GROUP = 4  # Of packed sequences: query heads for each key head.
BACKWARD_OPERATIONS = 2.5  # For each of the forward pass's.


class Problem:
    """Tensors are `[batch, heads, tokens, dim]`, or packed as `[tokens, heads, dim]`."""

    def __init__(
        self, inputs: Inputs, workload: Workload, samples: list[Sample], pairs: int | None
    ) -> None:
        """`pairs` of a query and a key are kept in all the heads, if their number is known."""
        self.inputs, self.workload, self._pairs = inputs, workload, pairs
        self._oracle = SampledOracle(inputs, workload, samples)

    def run(self, attend: Callable[..., Tensor], by_token: bool = False) -> Run:
        """`attend` takes the three operands. With `by_token`, it has tokens before heads."""

        def view(x: Tensor) -> Tensor:
            return x.transpose(1, 2) if by_token else x

        operands = self.inputs[:3]
        forward = functools.partial(attend, *map(view, operands))
        if not self.inputs.query.requires_grad:
            return Run([forward], lambda output: self.check(view(output)))

        def backward(output: Tensor) -> tuple[Tensor, ...]:
            leaves, output = (*operands, *self.workload.parameters), view(output)
            return output, *torch.autograd.grad(output, leaves, self.inputs.grad_output)

        return Run([forward], lambda results: self.check(*results), backward, self._rates)

    def check(self, output: Tensor, *gradients: Tensor) -> Json:
        return {"share_of_tolerance": self._oracle.check(output, *gradients)}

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
        self,
        settings: Settings,
        workload: str,
        value_dim: int | None = None,
        trains: bool = True,
        by_token: bool = False,
    ) -> None:
        """With `by_token`, the tensors lie in memory as flash-attn's do."""
        self.settings, self.is_causal = settings, workload == "causal"
        batch, heads, length = rows = settings.batch, settings.heads, settings.length
        widths = [settings.head_dim] * 2 + [value_dim or settings.head_dim] * 2
        inputs = settings.random_inputs(*((*rows, width) for width in widths), trains=trains)
        if by_token:
            inputs = Inputs(*(x.view(batch, length, heads, -1).transpose(1, 2) for x in inputs[:4]))
        samples = [Sample(0, slice(0, 1)), Sample(batch - 1, slice(heads - 1, heads))]
        if workload == "sliding_window":  # A sequence may be too long, but its two ends will do.
            reach, span = workloads.SLIDING_WINDOW, min(length, 4 * workloads.SLIDING_WINDOW)
            first, last = slice(0, span), slice(length - span, length)
            margin = reach if span < length else 0
            samples[0] = Sample(*samples[0][:2], first, first, slice(span - margin, span))
            samples[1] = Sample(*samples[1][:2], last, last, slice(margin))
        pairs = {"no_mask": length**2, "causal": length * (length + 1) // 2}.get(workload)
        made = workloads.named(workload, *rows, settings.device)
        super().__init__(inputs, made, samples, pairs and batch * heads * pairs)


class Published(Problem):
    """A layer of a model, as it calls `scaled_dot_product_attention`."""

    def __init__(self, layer: Layer, device: str) -> None:
        self.layer, heads = layer, layer.key_heads or layer.heads
        samples = [Sample(0, slice(0, 1)), Sample(layer.batch - 1, slice(heads - 1, heads))]
        workload = workloads.named(layer.workload, *layer[:3], device)
        pairs = layer.batch * layer.heads * layer.length * (layer.keys or layer.length)
        pairs //= 2 if layer.workload == "causal" else 1
        super().__init__(layer.random_inputs(device), workload, samples, pairs)

    def through(self, sdpa: Callable[..., Tensor]) -> Run:
        layer = self.layer
        options = {"is_causal": layer.workload == "causal", "enable_gqa": bool(layer.key_heads)}
        plain = self.run(functools.partial(sdpa, **options))
        if not layer.dropout:
            return plain
        run = self.run(functools.partial(sdpa, **options, dropout_p=layer.dropout))

        def check(results: Sequence[Tensor]) -> Json:
            """Each library drops other weights, but that moves a result by a known amount."""
            undropped, expected = plain.once(), (layer.dropout / (1 - layer.dropout)) ** 0.5
            for actual, whole in zip(results[::3], undropped[::3], strict=True):
                moved = float(
                    (actual - whole).detach().float().norm() / whole.detach().float().norm()
                )
                if not 0.8 < moved / expected < 1.25:
                    raise Mismatch(f"dropout moved a result by {moved:.2f}, not {expected:.2f}")
            return plain.check(undropped)

        return run._replace(check=check)


def in_float8(inputs: Inputs) -> Inputs:
    """With keys and values that float8 holds exactly."""
    key, value = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in inputs[1:3])
    return inputs._replace(key=key, value=value)


def latent(inputs: Inputs) -> Inputs:
    return inputs._replace(value=inputs.key[..., :512], grad_output=inputs.grad_output[..., :512])


class Packed(Problem):
    """Causal sequences end to end. The first, the middle one and the last are sampled."""

    def __init__(
        self,
        settings: Settings,
        lengths: Sequence[int],
        keys: int = 0,
        group: int = HEADS_IN_GROUP,
        adapt: Callable[[Inputs], Inputs] = lambda inputs: inputs,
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
            adapt(settings.random_inputs(query, key, key, query, trains=not keys)),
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
