"""`decode`: attention for the last few tokens of each sequence, against a cache."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._arguments import require_tensors, wrong_rank
from torchkeel._library import (
    autocast_dtype,
    define,
    needs_dispatch,
    register_as_constant,
    require_one_device,
)

from ._checks import (
    checked_scale,
    name_fault,
    on_another_device,
    refuse_gradients,
    require_mods,
)
from ._dispatch import call_traced
from ._eager import OPERATORS, rename
from ._scales import FLOAT8, Scale, checked_scales
from ._tracer import MaskMod, Mods, ScoreMod, trace

_NO_GRADIENTS = "decode: there are no gradients"


def decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    score_mod: ScoreMod | None = None,
    *,
    mask_mod: MaskMod | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    return_lse: bool = False,
    splits: int = 0,
    key_scale: Scale = None,
    value_scale: Scale = None,
) -> Any:
    """Attends from the last tokens of each sequence to the keys that the cache holds for it.

    Args:
        query: `[batch, heads, queries, head_dim]`. `heads` is a multiple of `key_heads`.
        key: `[batch, key_heads, capacity, head_dim]`, or with a page table
            `[pages, key_heads, page_size, head_dim]`. It holds the queries' own keys already.
            It has the query's dtype, or is float8.
        value: Like `key`, with a last dimension of its own. It may be a view of the first features
            of `key`, as in latent attention, where `head_dim` can be up to 576.
        lengths: int32 or int64 `[batch]`, on the query's device: each sequence's tokens, with the
            queries'. Each is from 0 to the capacity, and nothing past it is read.
        score_mod: `(score, b, h, q, k) -> score`. Query `i` has `q = lengths[b] - queries + i`.
        mask_mod: `(b, h, q, k) -> bool`, true where a pair is kept.
        page_table: int32 or int64 `[batch, pages of a sequence]`. Page -1 has been evicted, and
            its keys are masked.
        causal: Whether to hide from each query the tokens after it. Otherwise every query sees
            every key, and a modification that reads `q` needs at least as many keys as queries.
        scale: Defaults to `head_dim ** -0.5`.
        return_lse: Also return each row's natural log-sum-exp.
        splits: How many parts of each sequence run side by side. Zero chooses by the shapes. With
            any other number, a sequence's result does not depend on the rest of the batch.
        key_scale: What float8 keys are multiplied by: a number, or a float32 tensor of shape `[]`,
            `[key_heads]` or `[batch, key_heads]`. Defaults to 1.
        value_scale: The same for the values.

    Returns:
        The output, `[batch, heads, queries, value_dim]`, or a pair of it and the LSE. A query with
        no keys has a zero output and an LSE of -inf. There are no gradients.
    """
    tensors = query, key, value, lengths, page_table
    is_plain = not needs_dispatch(None, *tensors)
    if not is_plain:
        _check(*tensors, score_mod, mask_mod)
    try:
        if type(splits) is not int:
            splits = _checked_splits(splits)
        scale = checked_scale("decode", scale, query.shape[3])
        # The cache sets the dtype, since casting it would cost more than the attention.
        if (dtype := autocast_dtype(query)) and query.dtype is not key.dtype:
            tensors = query.to(dtype if key.dtype in FLOAT8 else key.dtype), *tensors[1:]
        scales = checked_scales("decode", key, key_scale, value_scale)
        arguments = *tensors, scale, splits, bool(causal), False, *scales, 2 if return_lse else 1
        attend = _attend_plain if is_plain else attend_to_cache
        results = attend("decode", (score_mod, mask_mod, None), *arguments)
    except Exception:
        if is_plain:
            name_fault(_check, *tensors, score_mod, mask_mod)
        raise
    return (results[0], results[1]) if return_lse else results[0]


def attend_to_cache(caller: str, mods: Sequence[Any], *arguments: Any) -> Sequence[Tensor]:
    """Takes the operator's arguments after the captures, and then how many results are needed."""
    if not needs_dispatch(None, *arguments[:5]):
        return _attend_plain(caller, mods, *arguments)
    refuse_gradients(_NO_GRADIENTS, *arguments[:3])
    results: Sequence[Tensor] = call_traced(
        "decode", Mods(*mods), arguments[0].device, arguments, caller
    )
    return results


def _attend_plain(caller: str, mods: Sequence[Any], *arguments: Any) -> Sequence[Tensor]:
    try:
        if torch.is_grad_enabled():
            refuse_gradients(_NO_GRADIENTS, *arguments[:3])
        program, captures = trace(mods, arguments[0].device)
        if captures:
            return _dispatch(program, captures, *arguments)
        results: Sequence[Tensor] = _native.call(
            _DECODE, arguments[-1] > 1, *_completed(program, captures, *arguments[:-1])
        )
        return results
    except Exception as error:
        rename(error, caller)
        raise


def _checked_splits(splits: Any) -> int:
    if not isinstance(splits, (int, numbers.Integral)):
        raise TypeError(f"decode: splits must be an int, got {type(splits).__name__}")
    return int(splits)


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    page_table: Tensor | None,
    score_mod: Any,
    mask_mod: Any,
) -> None:
    require_mods("decode", score_mod, mask_mod)
    names = ("query", "key", "value", "lengths", "page_table")
    tensors = [query, key, value, lengths] + ([] if page_table is None else [page_table])
    require_tensors("decode", names, *tensors)
    for name, tensor in zip(names, tensors, strict=False):
        if tensor.device != query.device:
            raise on_another_device("decode", name, tensor, query.device)
    for name, tensor in zip(names, (query, key, value), strict=False):
        if tensor.dim() != 4:
            raise wrong_rank("decode", name, tensor, (4,))


def _completed(*inputs: Any) -> tuple[Any, ...]:
    """The dispatcher omits the last arguments where they have their default."""
    return inputs + _DEFAULTS[len(inputs) - _REQUIRED :]


def _allocate(*inputs: Any) -> tuple[Tensor, Tensor]:
    _, _, query, key, value, lengths, page_table, *_, tokens_first, _, _ = _completed(*inputs)
    require_one_device("decode", query, key, value, lengths, page_table)
    batch, first, second, _ = query.shape
    rows = (batch, second, first) if tokens_first else (batch, first, second)
    output = query.new_empty((batch, first, second, value.size(3)))
    return output, query.new_empty(rows, dtype=torch.float32)


def _run(*inputs: Any) -> Any:
    return _native.call(_DECODE, True, *_completed(*inputs))


_SCHEMA = (
    "(str program, Tensor[] captures, Tensor query, Tensor key, Tensor value, Tensor lengths, "
    "Tensor? page_table, float scale, int splits, bool causal=False, bool tokens_first=False, "
    "Tensor? key_scale=None, Tensor? value_scale=None)"
)
_DEFAULTS = False, False, None, None
_REQUIRED = _SCHEMA.count(",") + 1 - len(_DEFAULTS)
_DECODE = _native.kernel("_decode_attention")
_operator = define("decode_attention", f"{_SCHEMA} -> (Tensor output, Tensor lse)", _allocate, _run)


def _dispatch(program: str, captures: list[Tensor], *arguments: Any) -> Sequence[Tensor]:
    inputs, count = arguments[:-1], arguments[-1]
    refuse_gradients(_NO_GRADIENTS, captures=captures)
    is_seen = needs_dispatch("decode", *inputs[:5], *captures)
    run = _operator if is_seen else functools.partial(_native.call, _DECODE, count > 1)
    results: Sequence[Tensor] = run(*_completed(program, captures, *inputs))
    return results


register_as_constant(_operator)
OPERATORS["decode"] = _dispatch
