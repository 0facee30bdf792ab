"""What attention costs besides its kernels' time: masks, small calls, compiling and memory."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel.attention import create_block_mask, flex_attention
from torchkeel.bench.attention import contenders
from torchkeel.bench.attention.problems import Dense, Packed
from torchkeel.bench.attention.settings import Settings
from torchkeel.bench.case import Json, Probe, Run
from torchkeel.bench.timing import synchronize
from torchkeel.testing.attention import workloads
from torchkeel.testing.footprint import RETURNS_FREED_MEMORY, peak_bytes
from torchkeel.testing.tolerance import Mismatch

BLOCK = 128
PACKED_LENGTH = 256


def block_mask(by_torch: bool, document: Tensor) -> Run:
    """Makes the causal block mask of each token's `document`."""
    create = _compiled_create_block_mask() if by_torch else create_block_mask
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
    from torch.nn.attention import flex_attention

    return torch.compile(flex_attention.create_block_mask, dynamic=False)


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


def fresh_environment(empty_folder: str) -> dict[str, str]:
    """For the process that runs the probes, of which `cold_start` must be the first."""
    # NVRTC has a cache of its own.
    return {"TORCHKEEL_CACHE_DIR": empty_folder, "CUDA_CACHE_DISABLE": "1", **RETURNS_FREED_MEMORY}


def cold_start(settings: Settings) -> Json:
    """The first forward and backward pass of a process, then those of a second modification."""

    def seconds(capped: Callable[[Tensor], Tensor], bias: workloads.ScoreMod) -> float:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return bias(capped(score), b, h, q, k)

        synchronize(settings.device)
        start = time.perf_counter()
        flex_attention(query, key, value, score_mod, mask_mod=workloads.causal).sum().backward()
        synchronize(settings.device)
        return time.perf_counter() - start

    query, key, value = settings.random_inputs()[:3]
    first = seconds(lambda score: 30 * torch.tanh(score / 30), workloads.alibi)
    second = seconds(lambda score: 50 * torch.tanh(score / 50), workloads.log_distance)
    return {"seconds": first, "next_seconds": second, **_native.jit_statistics()._asdict()}


def compiles(settings: Settings) -> Json:
    """How many more programs a modification needs when its lengths or its captures change."""

    def programs_made(length: int, document_length: int) -> int:
        documents = torch.arange(length, device=settings.device) // document_length
        slopes = torch.rand(settings.heads, device=settings.device)
        inputs = replace(settings, batch=1, length=length).random_inputs()
        before = sum(_native.jit_statistics())
        block_mask = create_block_mask(
            lambda b, h, q, k: documents[q] == documents[k], 1, 1, length, length, settings.device
        )
        output = flex_attention(
            *inputs[:3], lambda score, b, h, q, k: score - slopes[h] * (q - k).abs(), block_mask
        )
        output.sum().backward()
        return sum(_native.jit_statistics()) - before

    length = settings.length
    return {
        "first_call": programs_made(length, 100),
        "new_lengths": sum(programs_made(n, 100) for n in (1, length // 2 + 1, length + 77)),
        "new_captured_values": programs_made(length, 333),
    }


def memory(settings: Settings) -> Json:
    """Peak bytes of a causal pass each way, beyond the inputs, the output and the gradients."""
    lengths = [settings.length, 2 * settings.length]
    _extra_bytes(replace(settings, length=256))  # What is loaded once is not the call's.
    extra = [_extra_bytes(replace(settings, length=length)) for length in lengths]
    scores = [settings.batch * settings.heads * n**2 * settings.dtype.itemsize for n in lengths]
    return {"lengths": lengths, "extra_bytes": extra, "score_matrix_bytes": scores}


def _extra_bytes(settings: Settings) -> int:
    inputs = settings.random_inputs()
    results: list[Tensor] = []

    def forward_and_backward() -> None:
        results.append(flex_attention(*inputs[:3], mask_mod=workloads.causal))
        results.extend(torch.autograd.grad(results[0], inputs[:3], inputs.grad_output))

    peak = peak_bytes(forward_and_backward, settings.device)
    return max(0, peak - sum(result.nbytes for result in results))


_START = (
    "forward + backward take {seconds:.2f} s for a process's first modification and "
    "{next_seconds:.2f} s for its next ({compiles} compiled, {disk_hits} from the cache)"
)
# In the order in which they run.
PROBES = {
    "cold-start": Probe(cold_start, _START),
    "disk-start": Probe(cold_start, _START),  # In a second process, with the first one's cache.
    "compiles": Probe(
        compiles,
        "{first_call} for the first call, then {new_lengths} for new lengths and "
        "{new_captured_values} for new captured values",
    ),
    "memory": Probe(
        memory,
        "an extra {extra_bytes[0]:,} bytes at length {lengths[0]} and {extra_bytes[1]:,} at twice "
        "that (the scores would take {score_matrix_bytes[0]:,} and {score_matrix_bytes[1]:,})",
    ),
}
