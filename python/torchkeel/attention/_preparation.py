"""Checks the arguments of `flex_attention`, and turns them into those of the operator."""

from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import require_tensor, wrong_dtype
from torchkeel._library import WIDE_FLOATS, autocast_dtype

from ._block_mask import BlockMask
from ._checks import (
    checked_scale,
    on_another_device,
    require_mods,
    require_probability,
    unequal_heads,
)
from ._tracer import MaskMod, Mods, ScoreMod

# torch writes "no block mask" as one block of this size, made for one query and one key.
_ENDLESS_BLOCK = 2**30


class Constant(float):
    """Dynamo leaves it alone. It would make a plain float symbolic, and then trace all again."""


NO_DROPOUT = Constant(0.0)


def dropout_seed(query: Tensor) -> Tensor:
    """The kernels read it from memory, so each replay of a CUDA graph gets a new one."""
    return torch.randint(2**32, (2,), device=query.device)


def check_options(return_lse: bool, return_aux: Any, dropout_p: float) -> None:
    require_probability("flex_attention", dropout_p)
    if return_aux is None:
        return
    if not hasattr(return_aux, "max_scores"):
        raise TypeError(f"flex_attention: return_aux must be an AuxRequest, got {return_aux!r}")
    if return_lse:
        raise ValueError("flex_attention: pass return_lse or return_aux, got both")


def prepare(*inputs: Any) -> tuple[Mods, tuple[Any, ...]]:
    """What to trace, and the first fields of `Inputs`. It takes the arguments of `arranged`."""
    query, key, value, score_mod, _, mask_mod, *_ = inputs
    check_operands(query, key, value, score_mod, mask_mod)
    mods, arguments = arranged(*inputs)
    return Mods(*mods), arguments


def arranged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None,
    block_mask: Any,
    mask_mod: MaskMod | None,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[tuple[Any, Any, Any], tuple[Any, ...]]:
    batch, heads, queries, head_dim = query.shape
    key_batch, key_heads, keys, _ = key.shape
    if not enable_gqa and heads != key_heads:
        raise unequal_heads("flex_attention", heads, key_heads)
    dtype = autocast_dtype(query)
    if dtype and not query.dtype is key.dtype is value.dtype is dtype:
        check_operands(query, key, value, score_mod, mask_mod)  # The cast would hide a wrong dtype.
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if key_batch == 1 and batch != 1 and value.size(0) == 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)

    scale = checked_scale("flex_attention", scale, head_dim)
    if block_mask is None:
        return (score_mod, mask_mod, None), (query, key, value, scale, None, 0, 0)

    blocks = block_mask if isinstance(block_mask, BlockMask) else _from_torch(block_mask)
    mods = score_mod, blocks.mask_mod, mask_mod
    mask_queries, mask_keys = blocks.seq_lengths
    query_block, key_block = blocks.BLOCK_SIZE
    if query_block == key_block == _ENDLESS_BLOCK and mask_queries == mask_keys == 1:
        return mods, (query, key, value, scale, None, 0, 0)
    if mask_queries != queries or mask_keys != keys:
        raise ValueError(
            f"flex_attention: block_mask was made for {mask_queries} queries and {mask_keys} keys, "
            f"got {queries} and {keys}. Make a new one, or pass mask_mod= instead"
        )
    if (states := blocks._states_for(query)) is None:
        return mods, (query, key, value, scale, None, 0, 0)
    return mods, (query, key, value, scale, states, query_block, key_block)


def check_operands(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask_mod: Any
) -> None:
    require_mods("flex_attention", score_mod, mask_mod)
    for name, tensor in ("query", query), ("key", key), ("value", value):
        require_tensor("flex_attention", name, tensor)
        if tensor.dim() != 4:
            raise ValueError(
                f"flex_attention: {name} must be [batch, heads, length, dimension], "
                f"got shape {tuple(tensor.shape)}"
            )
        if tensor.dtype not in WIDE_FLOATS:
            raise wrong_dtype("flex_attention", name, tensor.dtype, WIDE_FLOATS)
        if tensor.device != query.device:
            raise on_another_device("flex_attention", name, tensor, query.device)


def _from_torch(block_mask: Any) -> BlockMask:
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(
            f"flex_attention: block_mask must be a BlockMask, got {type(block_mask).__name__}. "
            "Pass a function as mask_mod=, and index a mask tensor inside it"
        )
    return BlockMask.from_torch(block_mask)
