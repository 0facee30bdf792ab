"""The reference modifications. They run unchanged in PyTorch's FlexAttention too."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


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
    # Otherwise one block mask serves every head.
    mask_reads_head: bool = False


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
