"""What attention costs besides its kernels' time: masks, compiling and memory."""

import functools
import time
from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel.attention import create_block_mask, flex_attention
from torchkeel.bench.attention import contenders
from torchkeel.bench.attention.layers import Layer
from torchkeel.bench.attention.problems import Dense, Packed
from torchkeel.bench.case import Json, Run
from torchkeel.bench.timing import synchronize
from torchkeel.testing.attention import workloads
from torchkeel.testing.footprint import peak_bytes
from torchkeel.testing.tolerance import Mismatch

BLOCK = 128
PACKED_LENGTH = 256
# For a process whose peak on the CPU is measured, so that freed blocks leave its resident set.
RETURNS_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}


def block_mask(document: Tensor, by_torch: bool = False) -> Run:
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

    return Run([make], check)


@functools.cache
def _compiled_create_block_mask() -> Any:
    from torch.nn.attention import flex_attention

    return torch.compile(flex_attention.create_block_mask, dynamic=False)


def at_scale(layer: Layer, factor: int) -> Run:
    """One long sequence, or many short ones packed, of `factor` times the layer's length."""
    tokens = factor * layer.length
    if layer.workload == "packed":
        lengths = [min(PACKED_LENGTH, tokens - at) for at in range(0, tokens, PACKED_LENGTH)]
        run = contenders.packed(Packed(layer, lengths))
    else:
        run = contenders.with_mask_mod(Dense(layer._replace(length=tokens)))
    return run.adding(lambda _: {"tokens": tokens})


def fresh_environment(empty_folder: str) -> dict[str, str]:
    """For the process that runs the probes, of which `cold_start` must be the first."""
    # NVRTC has a cache of its own.
    return {"TORCHKEEL_CACHE_DIR": empty_folder, "CUDA_CACHE_DISABLE": "1", **RETURNS_FREED_MEMORY}


def cold_start(layer: Layer) -> Json:
    """The first forward and backward pass of a process, then those of a second modification."""

    def seconds(cap: int, bias: workloads.ScoreMod) -> float:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return bias(cap * torch.tanh(score / cap), b, h, q, k)

        synchronize(layer.device)
        start = time.perf_counter()
        flex_attention(query, key, value, score_mod, mask_mod=workloads.causal).sum().backward()
        synchronize(layer.device)
        return round(time.perf_counter() - start, 3)

    query, key, value = layer.random_inputs()[:3]
    first, second = seconds(30, workloads.alibi), seconds(50, workloads.log_distance)
    return {"seconds": first, "next_seconds": second, **_native.jit_statistics()._asdict()}


def compiles(layer: Layer) -> Json:
    """How many more programs a modification needs when its lengths or its captures change."""

    def programs_made(length: int, document_length: int) -> int:
        documents = torch.arange(length, device=layer.device) // document_length
        slopes = torch.rand(layer.heads, device=layer.device)
        operands = layer._replace(batch=1, length=length).random_inputs()[:3]
        before, sizes = sum(_native.jit_statistics()), (1, 1, length, length, layer.device)
        mask = create_block_mask(lambda b, h, q, k: documents[q] == documents[k], *sizes)
        output = flex_attention(*operands, lambda x, b, h, q, k: x - slopes[h] * abs(q - k), mask)
        output.sum().backward()
        return sum(_native.jit_statistics()) - before

    n = layer.length
    first, *later = (programs_made(length, 100) for length in (n, 1, n // 2 + 1, n + 77))
    captured = programs_made(n, 333)
    return {"first_call": first, "new_lengths": sum(later), "new_captured_values": captured}


def memory(layer: Layer) -> Json:
    """Peak bytes of a causal pass each way, beyond the inputs, the output and the gradients."""

    def extra_bytes(length: int) -> int:
        def forward_and_backward() -> None:
            output = flex_attention(*inputs[:3], mask_mod=workloads.causal)
            results.extend([output, *torch.autograd.grad(output, inputs[:3], inputs.grad_output)])

        inputs, results = layer._replace(length=length).random_inputs(), list[Tensor]()
        peak = peak_bytes(forward_and_backward, layer.device)
        return max(0, peak - sum(result.nbytes for result in results))

    lengths = [layer.length, 2 * layer.length]
    _, *extra = map(extra_bytes, [256, *lengths])  # What the first call loads is not a call's.
    scores = [layer.batch * layer.heads * n**2 * layer.dtype.itemsize for n in lengths]
    return {"lengths": lengths, "extra_bytes": extra, "score_matrix_bytes": scores}


# In the order in which they run. The second runs in another process, with the first one's cache.
PROBES = {
    "cold-start": cold_start,
    "disk-start": cold_start,
    "compiles": compiles,
    "memory": memory,
}
