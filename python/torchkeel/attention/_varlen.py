"""`varlen_attn`: attention within sequences of many lengths, packed end to end."""

import numbers
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import LARGEST_INT, require_tensor, wrong_dtype
from torchkeel._library import WIDE_FLOATS, autocast_dtype, needs_dispatch

from ._autograd import attend_traced
from ._checks import (
    checked_scale,
    name_fault,
    on_another_device,
    refuse_gradients,
    require_mods,
    require_probability,
    unequal_heads,
)
from ._dispatch import attend_plain, call_traced
from ._eager import OPERATORS
from ._precision import Precision, with_precision
from ._preparation import NO_DROPOUT, Constant, dropout_seed
from ._scales import FLOAT8, Scale, checked_scales
from ._tracer import MaskMod, Mods, ScoreMod

_OP = "varlen_attn"
_NO_GRADIENTS = "varlen_attn: there are no gradients with a block_table or with float8 keys"
_INTS: tuple[type[Any], ...] = int, torch.SymInt, numbers.Integral


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None = None,
    max_q: int | None = None,
    max_k: int | None = None,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = NO_DROPOUT,
    block_table: Tensor | None = None,
    key_scale: Scale = None,
    value_scale: Scale = None,
    precision: Precision = None,
) -> Any:
    """`flex_attention` within each of the sequences that are packed along the first dimension.

    The boundaries, the lengths and the block table are int32 or int64, on the query's device.

    Args:
        query: `[queries, heads, head_dim]`.
        key: `[keys, key_heads, head_dim]`, or with a block table
            `[pages, page_size, key_heads, head_dim]`.
        value: Like `key`, with a last dimension of its own.
        cu_seq_q: `[sequences + 1]`: 0, and then the end of each sequence's queries.
        cu_seq_k: The same for the keys. Defaults to `cu_seq_q`.
        max_q: Ignored.
        max_k: Ignored.
        return_aux: `AuxRequest(lse=True)` also returns the log-sum-exp, `[heads, queries]`.
        scale: Defaults to `head_dim ** -0.5`.
        window_size: How many keys a query sees before and after its own, or -1 for all, with the
            ends of the queries and the keys aligned. `(-1, 0)` is causal.
        enable_gqa: Lets `heads` be a multiple of `key_heads`.
        seqused_k: `[sequences]`: how many of each sequence's keys count.
        score_mod: `(score, b, h, q, k) -> score`, where `b` is the sequence's number, and `q` and
            `k` count from its first query and its first key.
        mask_mod: `(b, h, q, k) -> bool`, with the same indices.
        dropout_p: The probability of zeroing each weight.
        block_table: `[sequences, pages of a sequence]`: the pages that hold each sequence's keys,
            or -1 for one whose keys are masked. The lengths are `seqused_k`, or else the
            differences of `cu_seq_k`. There are then no gradients.
        key_scale: What float8 keys are multiplied by: a number, or a float32 tensor of shape `[]`,
            `[key_heads]` or `[sequences, key_heads]`. Defaults to 1. Float8 has no gradients.
        value_scale: The same for the values.
        precision: `"8bit"` lets Hopper multiply in 8 bits. There are then no gradients.

    Returns:
        The output, `[queries, heads, value_dim]`, or a pair of it and the LSE. Queries after the
        last sequence get zeros.
    """
    packing = cu_seq_q, cu_seq_q if cu_seq_k is None else cu_seq_k, seqused_k, block_table
    checked = query, key, value, packing, score_mod, mask_mod
    is_plain = cu_seq_q is not None and not needs_dispatch(None, query, key, value, *packing)
    if not is_plain:
        _check(*checked)
    try:
        _, heads, head_dim = query.shape
        if not enable_gqa and heads != key.shape[-2]:
            raise unequal_heads(_OP, heads, key.shape[-2])
        is_cache = block_table is not None or key.dtype in FLOAT8
        if is_cache:
            refuse_gradients(_NO_GRADIENTS, query, key, value)
        count = 2 if return_aux is not None and _wants_lse(return_aux) else 1
        dtype = autocast_dtype(query)
        if dtype and not query.dtype is key.dtype is value.dtype is dtype:
            _check(*checked)  # The cast would hide a wrong dtype.
            # A cache is not cast, since that would cost more than the attention.
            if not is_cache:
                key, value = key.to(dtype), value.to(dtype)
            query = query.to(dtype if key.dtype in FLOAT8 else key.dtype)

        dense = query, key, value, checked_scale(_OP, scale, head_dim), None, 0, 0
        dropout = (None, 0.0) if type(dropout_p) is Constant else _dropout(query, dropout_p)
        inputs: tuple[Any, ...] = dense + dropout + packing + _checked_window(window_size)
        if not (key_scale is None and value_scale is None):
            inputs += False, False, *checked_scales(_OP, key, key_scale, value_scale)
        if precision is not None:
            inputs = with_precision(_OP, precision, inputs)
        if is_plain and (not is_cache or (score_mod is None and mask_mod is None)):
            results = attend_plain(_OP, (score_mod, mask_mod, None), inputs, count)
        else:
            name, mods = "attend_to_pages" if is_cache else "attend", Mods(score_mod, mask_mod)
            results = call_traced(name, mods, query.device, (count, *inputs), _OP)
    except Exception:
        if is_plain:
            name_fault(_check, *checked)
        raise
    return (results[0], results[1]) if count == 2 else results[0]


def _dropout(query: Tensor, dropout_p: float) -> tuple[Tensor | None, float]:
    require_probability(_OP, dropout_p)
    return dropout_seed(query) if dropout_p > 0 else None, float(dropout_p)


def _attend_to_pages(program: str, captures: list[Tensor], *arguments: Any) -> Any:
    refuse_gradients(_NO_GRADIENTS, captures=captures)
    return attend_traced(program, captures, *arguments)


OPERATORS["attend_to_pages"] = _attend_to_pages


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: tuple[Any, ...],
    score_mod: Any,
    mask_mod: Any,
) -> None:
    _check_operands(query, key, value, is_paged=packing[-1] is not None)
    _check_indices(query.device, packing)
    require_mods(_OP, score_mod, mask_mod)


def _check_operands(query: Tensor, key: Tensor, value: Tensor, is_paged: bool) -> None:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        require_tensor(_OP, name, tensor)
        is_pool = is_paged and name != "query"
        if tensor.dim() != (4 if is_pool else 3):
            rows = "pages, page_size" if is_pool else "tokens"
            raise ValueError(
                f"{_OP}: {name} must be [{rows}, heads, dimension], got shape {tuple(tensor.shape)}"
            )
        if tensor.dtype not in WIDE_FLOATS and (name == "query" or tensor.dtype not in FLOAT8):
            raise wrong_dtype(_OP, name, tensor.dtype, WIDE_FLOATS)
        if tensor.device != query.device:
            raise on_another_device(_OP, name, tensor, query.device)


def _check_indices(device: torch.device, tensors: tuple[Any, ...]) -> None:
    names = "cu_seq_q", "cu_seq_k", "seqused_k", "block_table"
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None or name == "cu_seq_q":
            require_tensor(_OP, name, tensor)
            if tensor.device != device:
                raise on_another_device(_OP, name, tensor, device)


def _wants_lse(return_aux: Any) -> bool:
    if return_aux is None:
        return False
    if not hasattr(return_aux, "lse"):
        raise TypeError(f"{_OP}: return_aux must be an AuxRequest, got {return_aux!r}")
    if getattr(return_aux, "max_scores", False):
        raise ValueError(f"{_OP}: return_aux may ask only for the LSE, got max_scores=True")
    return bool(return_aux.lse)


def _checked_window(window_size: Any) -> tuple[Any, Any]:
    """Its two sides, as ints that an operator takes."""
    if isinstance(window_size, (tuple, list)) and len(window_size) == 2:
        left, right = window_size
        if isinstance(left, _INTS) and isinstance(right, _INTS) and left >= -1 and right >= -1:
            return min(left, LARGEST_INT), min(right, LARGEST_INT)
    raise ValueError(f"{_OP}: window_size must be two ints of at least -1, got {window_size!r}")
