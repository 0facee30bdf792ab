"""The other libraries' attention. Masks and biases are built here, outside the timing."""

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from torchkeel.bench.attention.problems import Dense, Packed, Published
from torchkeel.bench.attention.settings import Settings
from torchkeel.bench.case import Contender, Run
from torchkeel.testing.attention.workloads import MaskMod, Workload

_REFUSAL = "No available kernel|No viable backend|is not supported|Unsupported|cannot be used"


def _sdpa(problem: Dense | Published) -> Run:
    if isinstance(problem, Published):
        return problem.through(scaled_dot_product_attention)
    return problem.run(functools.partial(scaled_dot_product_attention, is_causal=problem.is_causal))


def _sdpa_on(backend: str, problem: Dense) -> Run:
    """The back end comes by name, since torch 2.11 cannot pickle an `SDPBackend`."""
    run = _sdpa(problem)
    return run._replace(context=lambda: sdpa_kernel(getattr(SDPBackend, backend)))


def _sdpa_with_bias(problem: Dense) -> Run:
    settings, workload = problem.settings, problem.workload
    assert workload.score_mod is not None
    assert workload.mask_mod is not None
    arange = functools.partial(torch.arange, device=settings.device)
    heads, positions = arange(settings.heads), arange(settings.length)
    indices = (arange(1), heads.view(1, -1, 1, 1), positions.view(-1, 1), positions)
    bias = workload.score_mod(torch.zeros((), device=settings.device), *indices)
    bias = bias.masked_fill_(~workload.mask_mod(*indices), -torch.inf).to(settings.dtype)
    return problem.run(functools.partial(scaled_dot_product_attention, attn_mask=bias))


def _flash_attention_4(problem: Dense | Packed) -> Run:
    library = importlib.import_module("flash_attn.cute")
    if isinstance(problem, Dense):  # It reads and writes views without a copy.
        dense = functools.partial(library.flash_attn_func, causal=problem.is_causal)
        return problem.run(lambda *operands: dense(*operands)[0], by_token=True)
    packing = {"cu_seqlens_q": problem.query_starts, "cu_seqlens_k": problem.key_starts}
    longest = {"max_seqlen_q": problem.longest[0], "max_seqlen_k": problem.longest[1]}
    packed = functools.partial(library.flash_attn_varlen_func, **packing, **longest, causal=True)
    return problem.run(lambda *operands: packed(*operands)[0])


def _torch_varlen(problem: Packed) -> Run:
    varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # Its keywords differ between releases.
    wanted = {"is_causal": True, "window_size": (-1, 0), "enable_gqa": True}
    options = {k: x for k, x in wanted.items() if k in inspect.signature(varlen_attn).parameters}
    packing = problem.query_starts, problem.key_starts, *problem.longest
    return problem.run(lambda *operands: varlen_attn(*operands, *packing, **options))


def flex(options: Mapping[str, object], problem: Dense) -> Run:
    attend = compiled_flex(problem.workload, problem.settings)
    return problem.run(functools.partial(attend, kernel_options=dict(options) or None))


@functools.cache
def compiled_flex(workload: Workload, settings: Settings) -> Any:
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


def _backward_tiles(streamed: int, held: int, stages: int, warps: int) -> dict[str, int]:
    """Flex's block holds keys and streams queries for dK and dV, and does the reverse for dQ."""
    sizes = {"BLOCK_M1": streamed, "BLOCK_N1": held, "BLOCK_M2": held, "BLOCK_N2": streamed}
    options = {**sizes, "num_stages": stages, "num_warps": warps}
    return {f"bwd_{name}": value for name, value in options.items()}


# Flex's `kernel_options`. It stages a tile of a bias in shared memory, which its default backward
# pass on Hopper has no room for. The others need less, from the nearest to that default onwards.
FLEX_TUNINGS: tuple[dict[str, int], ...] = (
    {},
    _backward_tiles(64, 128, stages=2, warps=8),
    _backward_tiles(32, 128, stages=3, warps=8),
    _backward_tiles(64, 64, stages=1, warps=4),
    _backward_tiles(32, 64, stages=3, warps=4),
)

SDPA = Contender("SDPA", _sdpa_with_bias)
PLAIN_SDPA = Contender("SDPA", _sdpa)
CUDNN = Contender("cuDNN", functools.partial(_sdpa_on, "CUDNN_ATTENTION"), _REFUSAL)
FA2 = Contender("FA2", functools.partial(_sdpa_on, "FLASH_ATTENTION"), _REFUSAL)
EFFICIENT = Contender("efficient", functools.partial(_sdpa_on, "EFFICIENT_ATTENTION"), _REFUSAL)
FA4 = Contender("FA4", _flash_attention_4, _REFUSAL, "flash-attention-4", compile_seconds=15)
TORCH_VARLEN = Contender("torch", _torch_varlen)
FLEX = Contender("flex", functools.partial(flex, {}), compile_seconds=16)
FLEX_FLASH = Contender(
    "flex FLASH", functools.partial(flex, {"BACKEND": "FLASH"}), _REFUSAL, "flex-flash", 20
)
