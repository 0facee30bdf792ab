"""Contests with compiled FlexAttention by the wall clock: a block mask, and a small call."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchkeel import attention
from torchkeel.bench import timing
from torchkeel.bench.attention import contenders, workloads
from torchkeel.bench.attention.oracle import Inputs, Oracle, Results
from torchkeel.bench.attention.suites import Settings
from torchkeel.bench.footprint import peak_bytes
from torchkeel.bench.report import Json, problem_of
from torchkeel.bench.tolerance import Mismatch

BLOCK = 128
MASK_LENGTH_FACTOR = 16  # A GPU's reference length becomes 128k.
SMALL_CALLS = 100  # Too few to fill the GPU's queue, which would make the host wait.

_Sides = dict[str, Callable[[], Any]]


def block_mask(settings: Settings) -> Json:
    """The time and the memory that a causal document mask takes to make."""
    sides, report = block_mask_sides(settings)
    document = _long_documents(settings)[0]
    # Documents are in order, so two blocks share one only if their nearest tokens do.
    firsts = torch.arange(0, len(document), BLOCK, device=settings.device)
    lasts = (firsts + BLOCK - 1).clamp(max=len(document) - 1)
    kept = (document[firsts, None] <= document[lasts]).tril()
    for side, make in sides.items():
        if not make().to_dense()[0, 0].bool().equal(kept):
            raise Mismatch(f"{side}: the block mask keeps the wrong blocks")

    times = _host_and_waiting_ms(sides, 1, settings)
    return {
        **report,
        "length": len(document),
        "milliseconds": {side: sum(parts) for side, parts in times.items()},
        "peak_bytes": {side: peak_bytes(sides[side], settings.device) for side in sides},
    }


def host_time(settings: Settings) -> Json:
    """How long a small forward call keeps the host busy."""
    sides, report = host_time_sides(settings)
    inputs, workload = _small_problem(settings)
    oracle = Oracle(inputs, workload.score_mod, workload.mask_mod)
    for call in sides.values():
        oracle.check(Results(call()))
    times = _host_and_waiting_ms(sides, SMALL_CALLS, settings)
    microseconds = {side: host * 1e3 / SMALL_CALLS for side, (host, _) in times.items()}
    return {**report, "microseconds": microseconds}


@functools.cache
def block_mask_sides(settings: Settings) -> tuple[_Sides, Json]:
    document = _long_documents(settings)
    length = document.size(1)
    arguments = workloads.causal_documents(document), 1, None, length, length, settings.device

    def peer() -> Callable[[], Any]:
        from torch.nn.attention.flex_attention import create_block_mask

        return functools.partial(torch.compile(create_block_mask, dynamic=False), *arguments)

    return _warmed_up(functools.partial(attention.create_block_mask, *arguments), peer, settings)


@functools.cache
def host_time_sides(settings: Settings) -> tuple[_Sides, Json]:
    inputs, workload = _small_problem(settings)
    tensors = inputs.query.detach(), inputs.key.detach(), inputs.value.detach()
    mask = attention.create_block_mask(workloads.causal, 1, 1, BLOCK, BLOCK, settings.device)

    def peer() -> Callable[[], Any]:
        attend = contenders.compiled_flex(workload, replace(settings, length=BLOCK))
        return functools.partial(attend, *tensors)

    ours = functools.partial(attention.flex_attention, *tensors, workload.score_mod, mask)
    return _warmed_up(ours, peer, settings)


def _long_documents(settings: Settings) -> Tensor:
    length = MASK_LENGTH_FACTOR * settings.length
    return workloads.random_documents(1, length, settings.length // 2, settings.device)


def _small_problem(settings: Settings) -> tuple[Inputs, workloads.Workload]:
    """Causal ALiBi with captured slopes, on one block."""
    small = replace(settings, batch=1, heads=4, length=BLOCK, head_dim=64)
    slopes = 2.0 ** -torch.arange(1, 1 + small.heads, device=settings.device)

    def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score - slopes[h] * (q - k)

    return small.random_inputs(), workloads.Workload("small", alibi, workloads.causal)


def _warmed_up(
    ours: Callable[[], Any], make_peer: Callable[[], Callable[[], Any]], settings: Settings
) -> tuple[_Sides, Json]:
    """The sides that have run once, and the start of a report, which says if the peer could not."""
    ours()
    timing.synchronize(settings.device)
    if not settings.peers:
        return {"ours": ours}, {}
    try:
        peer = make_peer()
        peer()
    except Exception as error:
        return {"ours": ours}, {"peer_problem": problem_of(error)}
    return {"ours": ours, "peer": peer}, {}


def _host_and_waiting_ms(sides: _Sides, calls: int, settings: Settings) -> dict[str, list[float]]:
    def turn(call: Callable[[], Any], mark: timing.Mark) -> None:
        for _ in range(calls):
            call()
        mark()
        timing.synchronize(settings.device)

    turns = {side: functools.partial(turn, call) for side, call in sides.items()}
    return timing.take_turns(turns, settings.repeats, "cpu")
