"""Each library's way to run a workload. Masks and biases are built here, outside the timing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from torchkeel import attention
from torchkeel.bench.attention.suites import Case, Settings, workload_of
from torchkeel.bench.attention.workloads import MaskMod, Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def ours(case: Case, settings: Settings) -> Attend:
    workload = workload_of(case, settings)
    masks: dict[str, Any] = {"mask_mod": workload.mask_mod}
    if case.suite.block_masks and workload.mask_mod is not None:
        batch = settings.batch if workload.mask_reads_batch else None
        heads = settings.heads if workload.mask_reads_head else None
        block_mask = attention.create_block_mask(
            workload.mask_mod, batch, heads, settings.length, settings.length, settings.device
        )
        masks = {"block_mask": block_mask}
    return functools.partial(attention.flex_attention, score_mod=workload.score_mod, **masks)


def peer(case: Case, settings: Settings) -> Attend:
    makers: dict[str, Callable[[Workload, Settings], Attend]] = {
        "cuDNN": functools.partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION),
        "FA2": functools.partial(_sdpa_on, SDPBackend.FLASH_ATTENTION),
        "flex": compiled_flex,
        "SDPA": _sdpa_with_bias,
    }
    attend = makers[case.suite.peer](workload_of(case, settings), settings)
    if not case.kernel_options:
        return attend
    tuned: Callable[..., Tensor] = attend
    return functools.partial(tuned, kernel_options=dict(case.kernel_options))


def _sdpa_on(backend: SDPBackend, workload: Workload, settings: Settings) -> Attend:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            is_causal = workload.mask_mod is not None
            return scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    return attend


def _sdpa_with_bias(workload: Workload, settings: Settings) -> Attend:
    assert workload.score_mod is not None
    assert workload.mask_mod is not None
    arange = functools.partial(torch.arange, device=settings.device)
    heads, positions = arange(settings.heads), arange(settings.length)
    indices = (arange(1), heads.view(1, -1, 1, 1), positions.view(-1, 1), positions)
    bias = workload.score_mod(torch.zeros((), device=settings.device), *indices)
    bias = bias.masked_fill_(~workload.mask_mod(*indices), -torch.inf).to(settings.dtype)
    return functools.partial(scaled_dot_product_attention, attn_mask=bias)


def compiled_flex(workload: Workload, settings: Settings) -> Attend:
    # Imported late, so that a process which measures a cold start has not paid for it already.
    import torch._dynamo
    from torch.nn.attention.flex_attention import flex_attention

    # Every modification recompiles the same function, and past the limit it would run eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    mode = "max-autotune-no-cudagraphs" if settings.autotune else None
    compiled: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=mode)
    block_mask = None
    if workload.mask_mod is not None:
        heads = settings.heads if workload.mask_reads_head else 1
        batch = settings.batch if workload.mask_reads_batch else 1
        block_mask = torch_block_mask(
            workload.mask_mod, heads, settings.length, settings.device, batch
        )
    return functools.partial(compiled, score_mod=workload.score_mod, block_mask=block_mask)


def torch_block_mask(
    mask_mod: MaskMod, heads: int, length: int, device: str, batch: int = 1
) -> Any:
    """What PyTorch's `create_block_mask` gives, but a head at a time: it builds the dense mask."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    def of_head(head: int) -> BlockMask:
        return create_block_mask(
            lambda b, h, q, k: mask_mod(b, h + head, q, k), batch, None, length, length, device
        )

    masks = [of_head(head) for head in range(heads)]
    lists: dict[str, Any] = {
        name: torch.cat([getattr(mask, name) for mask in masks], dim=1)
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    }
    return BlockMask.from_kv_blocks(**lists, mask_mod=mask_mod, seq_lengths=(length, length))
