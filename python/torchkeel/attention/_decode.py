"""`decode`: attention for the last few tokens of each sequence, against a cache."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._arguments import require_tensors, wrong_rank
from torchkeel._library import autocast_dtype, define, needs_dispatch, register_as_constant

from ._checks import checked_scale, on_another_device, refuse_gradients, require_mods
from ._dispatch import OPERATORS, call_traced
from ._tracer import MaskMod, Mods, ScoreMod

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
) -> Any:
    """Attends from the last tokens of each sequence to the keys that the cache holds for it.

    Args:
        query: `[batch, heads, queries, head_dim]`. `heads` is a multiple of `key_heads`.
        key: `[batch, key_heads, capacity, head_dim]`, or with a page table
            `[pages, key_heads, page_size, head_dim]`. It holds the queries' own keys already.
        value: Like `key`, with a last dimension of its own.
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
            any other number, a sequence's bits do not depend on the rest of the batch.

    Returns:
        The output, `[batch, heads, queries, value_dim]`, or a pair of it and the LSE. A query with
        no keys has a zero output and an LSE of -inf. There are no gradients.
    """
    _check_types(query, key, value, lengths, page_table)
    refuse_gradients(_NO_GRADIENTS, query, key, value)
    require_mods("decode", score_mod, mask_mod)
    if not isinstance(splits, (int, numbers.Integral)):
        raise TypeError(f"decode: splits must be an int, got {type(splits).__name__}")
    scale = checked_scale("decode", scale, query.size(3))
    # The cache sets the dtype, since casting it would cost more than the attention.
    if autocast_dtype(query):
        query = query.to(key.dtype)

    mods = Mods(score_mod, mask_mod)
    arguments = query, key, value, lengths, page_table, scale, int(splits), bool(causal)
    output, lse = call_traced("decode", mods, query.device, arguments, "decode")
    return (output, lse) if return_lse else output


def _check_types(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, page_table: Tensor | None
) -> None:
    """Checks what C++ cannot see, and what allocation relies on."""
    names = ("query", "key", "value", "lengths", "page_table")
    tensors = [query, key, value, lengths] + ([] if page_table is None else [page_table])
    require_tensors("decode", names, *tensors)
    for name, tensor in zip(names, tensors, strict=False):
        if tensor.device != query.device:
            raise on_another_device("decode", name, tensor, query.device)
    for name, tensor in zip(names, (query, key, value), strict=False):
        if tensor.dim() != 4:
            raise wrong_rank("decode", name, tensor, (4,))


def _allocate(
    program: str, captures: list[Tensor], query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    rows = query.shape[:3]
    return query.new_empty((*rows, value.size(3))), query.new_empty(rows, dtype=torch.float32)


def _run(*inputs: Any) -> tuple[Tensor, Tensor]:
    results = _allocate(*inputs)
    _native.call(_native.ops._decode_attention_into.default, *results, *inputs)
    return results


_operator = define(
    "decode_attention",
    "(str program, Tensor[] captures, Tensor query, Tensor key, Tensor value, Tensor lengths, "
    "Tensor? page_table, float scale, int splits, bool causal=False)"
    " -> (Tensor output, Tensor lse)",
    _allocate,
    _run,
)


def _dispatch(program: str, captures: list[Tensor], *arguments: Any) -> Sequence[Tensor]:
    refuse_gradients(_NO_GRADIENTS, captures=captures)
    run = _operator if needs_dispatch("decode", *arguments[:4], *captures) else _run
    results: Sequence[Tensor] = run(program, captures, *arguments)
    return results


register_as_constant(_operator)
OPERATORS["decode"] = _dispatch
