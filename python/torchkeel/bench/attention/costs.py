"""Contests other than of a kernel's speed: a block mask, a small call, and ten times the tokens."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchkeel import attention
from torchkeel.bench.attention import contenders
from torchkeel.bench.attention.problems import Dense, Packed
from torchkeel.bench.attention.settings import Settings
from torchkeel.bench.case import Json, Run
from torchkeel.bench.footprint import peak_bytes
from torchkeel.bench.timing import synchronize
from torchkeel.testing.attention import workloads
from torchkeel.testing.tolerance import Mismatch

BLOCK = 128
SMALL_CALLS = 100  # Too few to fill the GPU's queue, which would make the host wait.
PACKED_LENGTH = 256


def block_mask(by_torch: bool, document: Tensor) -> Run:
    """Makes the causal block mask of each token's `document`."""
    create = _compiled_create_block_mask() if by_torch else attention.create_block_mask
    length, device = document.size(1), document.device.type
    mask_mod = workloads.causal_documents(document)

    def make() -> Any:
        mask = create(mask_mod, 1, None, length, length, device)
        synchronize(device)
        return mask

    def check(mask: Any) -> Json:
        # Documents are in order, so two blocks share one only if their nearest tokens do.
        firsts = torch.arange(0, length, BLOCK, device=device)
        lasts = (firsts + BLOCK - 1).clamp(max=length - 1)
        kept = (document[0, firsts, None] <= document[0, lasts]).tril()
        if not mask.to_dense()[0, 0].bool().equal(kept):
            raise Mismatch("the block mask keeps the wrong blocks")
        return {"shape": {"length": length}}

    return Run([make], check, figures=lambda _: {"peak_bytes": peak_bytes(make, device)})


@functools.cache
def _compiled_create_block_mask() -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return torch.compile(create_block_mask, dynamic=False)


def small_calls(make: Callable[[Dense], Run], problem: Dense) -> Run:
    run = make(problem)
    return run._replace(calls=[*run.calls] * SMALL_CALLS)


def at_scale(workload: str, factor: int, settings: Settings) -> Run:
    """One long sequence, or many short ones packed, of `factor` times the settings' length."""
    tokens = factor * settings.length
    if workload == "packed":
        lengths = [min(PACKED_LENGTH, tokens - at) for at in range(0, tokens, PACKED_LENGTH)]
        run = contenders.packed(Packed(settings, lengths, group=1))
    else:
        run = contenders.with_mask_mod(Dense(replace(settings, length=tokens), workload))
    return run._replace(
        figures=lambda _: {"tokens": tokens, "peak_bytes": peak_bytes(run.once, settings.device)}
    )
