"""The reference modifications. They run unchanged in PyTorch's FlexAttention too."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

SLIDING_WINDOW = 256


def relative(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score + (q - k).abs()


def relative_x2(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score + 2 * (q - k).abs()


def doubled(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return 2 * score


def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score - (q - k).abs() * torch.exp2(-(h + 1.0))


def additive(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score + 0.01 * (q + k)


def decay(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score * torch.exp(-0.1 * (q - k).abs())


def sine(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score + 0.1 * torch.sin(2 * math.pi * (q - k) / 64)


def log_distance(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score - torch.log(1.0 + (q - k).abs())


def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return k <= q


def window(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (q - k).abs() <= 256


def sliding_window(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (k <= q) & (q - k < SLIDING_WINDOW)


def block_diagonal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q // 64 == k // 64


def checkerboard(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (q + k) % 2 == 0


def even_heads_causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (h % 2 == 0) & (k <= q)


def strided(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (k % 4 == 0) | (q == k)


def causal_global(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (k <= q) | (k < 4)


def dilated(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    distance = (q - k).abs()
    return (distance & (distance - 1)) == 0


def causal_documents(document: Tensor) -> MaskMod:
    return lambda b, h, q, k: (document[b, q] == document[b, k]) & (k <= q)


def score_form(mask_mod: MaskMod) -> ScoreMod:
    """The mask as many people write it: a score modification that returns -inf."""

    def masked(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return torch.where(mask_mod(b, h, q, k), score, -float("inf"))

    return masked


@dataclass(frozen=True)
class Workload:
    name: str
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None
    # Otherwise one block mask serves every head, or every sequence.
    mask_reads_head: bool = False
    mask_reads_batch: bool = False
    # Tensors that `score_mod` learns. Each has a row for each head.
    parameters: tuple[Tensor, ...] = ()


SCORES = (
    Workload("relative", relative),
    Workload("relative_x2", relative_x2),
    Workload("doubled", doubled),
    Workload("alibi", alibi),
    Workload("additive", additive),
    Workload("decay", decay),
    Workload("sine", sine),
    Workload("log_distance", log_distance),
)

MASKS = (
    Workload("causal", mask_mod=causal),
    Workload("window", mask_mod=window),
    Workload("block_diagonal", mask_mod=block_diagonal),
    Workload("checkerboard", mask_mod=checkerboard),
    Workload("even_heads_causal", mask_mod=even_heads_causal, mask_reads_head=True),
    Workload("strided", mask_mod=strided),
    Workload("causal_global", mask_mod=causal_global),
    Workload("dilated", mask_mod=dilated),
)

WORKLOADS = SCORES + MASKS


@functools.cache
def named(name: str, batch: int, heads: int, length: int, device: str) -> Workload:
    """Cached, so that what was compiled for a workload's captured tensors is used again."""
    if name == "packed_documents":
        mask_mod = causal_documents(random_documents(batch, length, length // 8, device))
        return Workload(name, mask_mod=mask_mod, mask_reads_batch=True)
    if name == "learned_relative_bias":
        table = torch.randn(heads, 2 * length - 1, generator=torch.Generator().manual_seed(0))
        table = table.to(device).requires_grad_()
        return Workload(
            name, lambda x, b, h, q, k: x + table[h, q - k + (length - 1)], parameters=(table,)
        )
    if name == "captured_alibi":
        slopes = 2.0 ** -torch.arange(1, 1 + heads, device=device)
        return Workload(name, lambda x, b, h, q, k: x - slopes[h] * (q - k), causal)
    others = (
        Workload("no_mask"),
        Workload("causal_alibi", alibi, causal),
        Workload("sliding_window", mask_mod=sliding_window),
    )
    known = {w.name: w for w in WORKLOADS + others}[name.removesuffix("_score")]
    if known.mask_mod and name.endswith("_score"):
        return Workload(name, score_form(known.mask_mod))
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
