"""`flex_attention` and `explain`: from torch's arguments to those of the operator."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._arguments import require_tensor, wrong_dtype
from torchkeel._library import WIDE_FLOATS, autocast_dtype, has_dtensor, needs_dispatch

from ._block_mask import BlockMask
from ._checks import (
    checked_scale,
    name_fault,
    on_another_device,
    require_mods,
    require_probability,
    unequal_heads,
)
from ._dispatch import attend, attend_plain
from ._explanation import Call, Explanation
from ._operators import completed
from ._tracer import MaskMod, Mods, ScoreMod, trace

FlexKernelOptions = dict[str, Any]  # They tune torch's kernels, so any key is taken and ignored.
# torch writes "no block mask" as one block of this size, made for one query and one key.
_ENDLESS_BLOCK = 2**30


class Constant(float):
    """Dynamo leaves it alone. It would make a plain float symbolic, and then trace all again."""


NO_DROPOUT = Constant(0.0)


class AuxRequest(NamedTuple):
    """What `flex_attention` should return besides its output."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """The answer to an `AuxRequest`. What was not asked for is None."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = NO_DROPOUT,
) -> Any:
    """Computes `softmax(score_mod(scale * query @ key.mT)) @ value` over the pairs that are kept.

    Args:
        query: `[batch, heads, queries, head_dim]`.
        key: `[batch or 1, key_heads, keys, head_dim]`.
        value: `[batch or 1, key_heads, keys, value_dim]`.
        score_mod: `(score, b, h, q, k) -> score`. It sees the scaled score.
        block_mask: From `create_block_mask` or `BlockMask.from_kv_blocks`, ours or torch's.
        scale: Defaults to `head_dim ** -0.5`.
        enable_gqa: Lets `heads` be a multiple of `key_heads`.
        return_lse: Also return each row's natural log-sum-exp, which is differentiable.
        kernel_options: Ignored. They tune torch's Triton kernels.
        return_aux: Which of the log-sum-exp and each row's greatest modified score to return in an
            `AuxOutput`. The greatest scores have no gradient.
        mask_mod: `(b, h, q, k) -> bool`, true where a pair is kept. It needs no block mask. With
            one, a pair must be kept by both.
        dropout_p: The probability of zeroing each weight, drawn from torch's generator. It applies
            whenever it is not 0, so pass 0 for evaluation.

    Returns:
        The output, `[batch, heads, queries, value_dim]`, or a pair of it and the LSE or the
        `AuxOutput`. A row with no kept pair has a zero output and an LSE of -inf.
    """
    inputs = query, key, value, score_mod, block_mask, mask_mod, scale, enable_gqa
    if type(dropout_p) is Constant:
        dropout_p = 0.0
    is_usual = return_aux is None and not return_lse and type(dropout_p) is float
    if is_usual and not needs_dispatch(None, query, key, value) and not dropout_p:
        try:
            return attend_plain("flex_attention", *_arranged(*inputs), 1)[0]
        except Exception:
            name_fault(_check, query, key, value, score_mod, mask_mod)
            raise
    if has_dtensor(query, key, value):
        from torchkeel.distributed._sharded_attention import sharded_attention

        results = sharded_attention(inputs, return_lse, return_aux, dropout_p)
    else:
        check_options(return_lse, return_aux, dropout_p)
        mods, arguments = prepare(*inputs)
        if dropout_p > 0:
            arguments += dropout_seed(query), float(dropout_p)
        if return_aux is None:
            count = 2 if return_lse else 1
        else:
            count = 3 if return_aux.max_scores else 2
        results = attend("flex_attention", mods, arguments, count)
    if return_aux is not None:
        output, lse, *max_scores = results
        return output, AuxOutput(lse if return_aux.lse else None, *max_scores)
    return (results[0], results[1]) if return_lse else results[0]


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = 0.0,
) -> Explanation:
    """The back end, the simplified program and the tiles that `flex_attention` would run."""
    check_options(return_lse, return_aux, dropout_p)
    mods, arguments = prepare(query, key, value, score_mod, block_mask, mask_mod, scale, enable_gqa)
    traced = trace(mods, query.device)
    seed = query.new_empty(2, dtype=torch.int64) if dropout_p > 0 else None
    arguments = completed((*arguments, seed, float(dropout_p)))
    backend, program, decodes = _native.call(_native.ops._explain_attention, *traced, *arguments)
    shape = query.size(0), query.size(1), query.size(2), key.size(2)
    call = Call(*traced, shape, arguments[4], arguments[5:7])
    wants_max = return_aux is not None and return_aux.max_scores
    return Explanation(backend, program, call, decodes and not wants_max)


def dropout_seed(query: Tensor) -> Tensor:
    """The kernels read it from memory, so each replay of a CUDA graph gets a new one."""
    return torch.randint(2**32, (2,), device=query.device)


def check_options(return_lse: bool, return_aux: AuxRequest | None, dropout_p: float) -> None:
    require_probability("flex_attention", dropout_p)
    if return_aux is None:
        return
    if not hasattr(return_aux, "max_scores"):
        raise TypeError(f"flex_attention: return_aux must be an AuxRequest, got {return_aux!r}")
    if return_lse:
        raise ValueError("flex_attention: pass return_lse or return_aux, got both")


def prepare(*inputs: Any) -> tuple[Mods, tuple[Any, ...]]:
    """What to trace, and the first fields of `Inputs`. It takes the arguments of `_arranged`."""
    query, key, value, score_mod, _, mask_mod, *_ = inputs
    _check(query, key, value, score_mod, mask_mod)
    mods, arguments = _arranged(*inputs)
    return Mods(*mods), arguments


def _arranged(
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
        _check(query, key, value, score_mod, mask_mod)  # The cast would hide a wrong dtype.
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
    states = blocks._four_dimensions()
    if states.device != query.device:
        raise on_another_device("flex_attention", "block_mask", states, query.device)
    return mods, (query, key, value, scale, states, query_block, key_block)


def _check(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask_mod: Any) -> None:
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
