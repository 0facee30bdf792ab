"""torchkeel's ways to run each problem. Masks and pages are built here, outside the timing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchkeel import attention, flash_attn
from torchkeel.bench import bandwidth
from torchkeel.bench.attention.problems import Dense, Packed, mask_shape
from torchkeel.bench.case import Contender, Json, Run
from torchkeel.testing.tolerance import Mismatch, rms

EIGHT_BIT_ERROR = 0.06
_REFUSAL = r"^(NotImplemented|Value)Error: (\w+_attention|create_block_mask|decode|\w+_attn\w*): "
_CAUSAL: Json = {"window_size": (-1, 0), "enable_gqa": True}


def ours(make: Callable[..., Run], name: str = "ours", **options: Any) -> Contender:
    return Contender(name, partial(make, **options), _REFUSAL)


def with_mask_mod(problem: Dense, **options: Any) -> Run:
    options |= {"mask_mod": problem.workload.mask_mod, "enable_gqa": bool(problem.layer.key_heads)}
    return problem.run(attention.flex_attention, problem.workload.score_mod, **options)


def in_8_bits(problem: Dense) -> Run:
    def check(output: Tensor) -> Json:
        """Against our 16-bit output, which the same case checks against float64."""
        wide = with_mask_mod(problem).once().float()
        if not (error := float(rms(output - wide) / rms(wide))) < EIGHT_BIT_ERROR:
            raise Mismatch(f"the output's relative error is {error:.1%}")
        return {"relative_error": error}

    return with_mask_mod(problem, precision="8bit")._replace(check=check)


def with_block_mask(problem: Dense) -> Run:
    layer, mask_mod = problem.layer, problem.workload.mask_mod
    sizes = *mask_shape(layer), layer.length, layer.length
    mask = mask_mod and attention.create_block_mask(mask_mod, *sizes, layer.device)
    return problem.run(attention.flex_attention, problem.workload.score_mod, mask)


def packed(problem: Packed) -> Run:
    return problem.run(attention.varlen_attn, *problem.packing, **_CAUSAL)


def paged(problem: Packed, page_size: int, in_two_calls: bool = False) -> Run:
    """In two calls, the first sequence is prefilled and the others are decoded."""
    keys, values, table = problem.pages(page_size)
    count = 1 if in_two_calls else len(table)
    starts, lengths = problem.query_starts[: count + 1], problem.key_lengths
    chunks, rest = problem.inputs.query.tensor_split([int(starts[-1])])
    options = {"seqused_k": lengths[:count], "block_table": table[:count], **_CAUSAL}
    arguments = chunks, keys, values, starts, None, *problem.longest
    prefill = partial(attention.varlen_attn, *arguments, **options)
    if not in_two_calls:
        return Run([prefill], problem.check)
    operands = rest.unsqueeze(2), _by_head(keys), _by_head(values), lengths[1:]
    decode = partial(attention.decode, *operands, page_table=table[1:])
    return Run([lambda: (prefill(), decode().squeeze(2))], lambda x: problem.check(torch.cat(x)))


def decoding(problem: Packed, page_size: int = 0, dtype: torch.dtype | None = None) -> Run:
    layer, batch = problem.layer, len(problem.key_lengths)
    query, key, value = (torch.unflatten(x, 0, (batch, -1)) for x in problem.inputs[:3])
    key, value, table = problem.pages(page_size) if page_size else (key, value, None)
    pools = [key] if layer.value_dim else [key, value]
    read = [_by_head(pool).to(dtype or layer.dtype) for pool in pools]
    operands = _by_head(query), read[0], read[-1][..., : value.size(3)], problem.key_lengths
    shape = {"batch": batch, "heads": layer.heads, "key_heads": layer.key_heads, "keys": layer.keys}

    def check(output: Tensor) -> Json:
        return {**problem.check(_by_head(output).flatten(0, 1)), "shape": shape}

    decode = partial(attention.decode, *operands, page_table=table)
    return bandwidth.moving(read, [decode], check).adding(problem.rates)


def _by_head(cache: Tensor) -> Tensor:
    """In `decode`'s own layout."""
    return cache.transpose(1, 2).contiguous()


MASK_MOD, BLOCK_MASK = ours(with_mask_mod), ours(with_block_mask)
FLASH_ATTN = ours(Dense.as_flash_attn, attend=flash_attn.flash_attn_func)
SDPA = ours(Dense.as_sdpa, attend=attention.scaled_dot_product_attention)
