"""The other libraries' attention. Masks and biases are built here, outside the timing."""

import importlib
import inspect
from functools import cache, partial
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from torchkeel.bench.attention.layers import Layer
from torchkeel.bench.attention.problems import Dense, Packed, mask_shape, workload_of
from torchkeel.bench.case import Contender, Json, Run

_REFUSAL = "No available kernel|No viable backend|is not supported|Unsupported|cannot be used"


def _sdpa(problem: Dense) -> Run:
    return problem.as_sdpa(scaled_dot_product_attention)


def _sdpa_on(backend: str, problem: Dense) -> Run:
    """The back end comes by name, since torch 2.11 cannot pickle an `SDPBackend`."""
    return _sdpa(problem)._replace(context=partial(sdpa_kernel, getattr(SDPBackend, backend)))


def _sdpa_with_bias(problem: Dense) -> Run:
    layer, workload = problem.layer, cast(Any, problem.workload)
    b, heads, positions = (torch.arange(x, device=layer.device) for x in (1, *layer[1:3]))
    indices = b, heads.view(1, -1, 1, 1), positions.view(-1, 1), positions
    bias = workload.score_mod(torch.zeros((), device=layer.device), *indices)
    bias = bias.masked_fill_(~workload.mask_mod(*indices), -torch.inf).to(layer.dtype)
    return problem.run(scaled_dot_product_attention, bias)


def _flash_attention_4(problem: Dense | Packed) -> Run:
    library = importlib.import_module("flash_attn.cute")
    if isinstance(problem, Dense):  # It reads and writes views without a copy.
        return problem.as_flash_attn(lambda *x, **rest: library.flash_attn_func(*x, **rest)[0])
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    packing = dict(zip(names, problem.packing, strict=True))
    return problem.run(lambda *x: library.flash_attn_varlen_func(*x, **packing, causal=True)[0])


def _torch_varlen(problem: Packed) -> Run:
    varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # Its keywords differ between releases.
    wanted: Json = {"is_causal": True, "window_size": (-1, 0), "enable_gqa": True}
    options = {k: x for k, x in wanted.items() if k in inspect.signature(varlen_attn).parameters}
    return problem.run(varlen_attn, *problem.packing, **options)


def flex(options: Json, autotune: bool, problem: Dense) -> Run:
    return problem.run(compiled_flex(problem.layer, autotune), kernel_options=options or None)


@cache
def compiled_flex(layer: Layer, autotune: bool) -> Any:
    # Imported late, so that a process which measures a cold start has not paid for it already.
    import torch._dynamo
    from torch.nn.attention.flex_attention import flex_attention

    # Every modification recompiles the same function, and past the limit it would run eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    mode, (workload, _) = "max-autotune-no-cudagraphs" if autotune else None, workload_of(layer)
    compiled: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=mode)
    block_mask = workload.mask_mod and torch_block_mask(workload.mask_mod, layer)
    return partial(compiled, score_mod=workload.score_mod, block_mask=block_mask)


def torch_block_mask(mask_mod: Any, layer: Layer) -> Any:
    """What PyTorch's `create_block_mask` gives, but a head at a time: it builds the dense mask."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    def of_head(head: int) -> BlockMask:
        sizes = batch, None, *lengths, layer.device
        return create_block_mask(lambda b, h, q, k: mask_mod(b, h + head, q, k), *sizes)

    (batch, heads), lengths = mask_shape(layer), (layer.length, layer.length)
    masks = [of_head(head) for head in range(heads)]
    names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
    lists: Json = {name: torch.cat([getattr(x, name) for x in masks], dim=1) for name in names}
    return BlockMask.from_kv_blocks(**lists, mask_mod=mask_mod, seq_lengths=lengths)


# Flex stages a tile of a bias in shared memory, which its default backward pass on Hopper has no
# room for. These `kernel_options` need less. A block holds keys and streams queries for dK and dV,
# and does the reverse for dQ.
_NAMES = "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps"
FLEX_TUNINGS: list[Json] = [{}] + [
    {f"bwd_{name}": x for name, x in zip(_NAMES, (m, n, n, m, *rest), strict=True)}
    for m, n, *rest in [(64, 128, 2, 8), (32, 128, 3, 8), (64, 64, 1, 4), (32, 64, 3, 4)]
]

SDPA = Contender("SDPA", _sdpa)
BIASED = Contender("SDPA", _sdpa_with_bias)
CUDNN = Contender("cuDNN", partial(_sdpa_on, "CUDNN_ATTENTION"), _REFUSAL)
FA2 = Contender("FA2", partial(_sdpa_on, "FLASH_ATTENTION"), _REFUSAL)
EFFICIENT = Contender("efficient", partial(_sdpa_on, "EFFICIENT_ATTENTION"), _REFUSAL)
FA4 = Contender("FA4", _flash_attention_4, _REFUSAL, "flash-attention-4", compile_seconds=15)
TORCH_VARLEN = Contender("torch", _torch_varlen)


def flexes(autotune: bool, tuning: Json | None = None) -> list[Contender]:
    """FlexAttention's Triton back end, and its `FLASH` one unless there is a `tuning`."""
    triton = Contender("flex", partial(flex, tuning or {}, autotune), compile_seconds=16)
    flash = partial(flex, {"BACKEND": "FLASH"}, autotune)
    if tuning is None:
        return [triton, Contender("flex FLASH", flash, _REFUSAL, "flex-flash", 20)]
    return [triton._replace(compile_seconds=60)]
