"""`scaled_dot_product_attention`: from torch's ranks and broadcasting to four dimensions."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import require_tensor, wrong_dtype
from torchkeel._internals import has_autocast
from torchkeel._library import WIDE_FLOATS, autocast_dtype, needs_dispatch

from ._checks import checked_scale, name_fault, on_another_device, require_probability
from ._dense import attend_dense
from ._dispatch import attend
from ._preparation import dropout_seed
from ._sdpa_masks import BLOCK, OP, mods_and_states


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on torchkeel's kernels.

    Args:
        query: `[..., queries, head_dim]`. The leading dimensions of the three operands broadcast.
        key: `[..., keys, head_dim]`.
        value: `[..., keys, value_dim]`.
        attn_mask: Broadcasts to `[..., queries, keys]`. A bool mask is true where a pair is kept.
            A float mask is added to the scores, and gets a gradient if it requires one. Tiles that
            are false or -inf throughout are skipped. It may also be one of torch's `CausalBias`.
        dropout_p: The probability of zeroing each weight. Pass 0 for evaluation.
        is_causal: Query `i` sees the keys up to `i`. With a mask, both must keep a pair.
        scale: Defaults to `head_dim ** -0.5`.
        enable_gqa: Lets the query's heads, its third dimension from the end, be a multiple of the
            key's and of the value's.

    Returns:
        The output, `[..., queries, value_dim]`. A query with no kept pair gets zeros.
    """
    is_plain = not needs_dispatch(None, query, key, value)
    if not is_plain or has_autocast():
        _check(query, key, value)
        if dtype := autocast_dtype(query):
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    operands = query, key, value
    try:
        shapes = query.shape, key.shape, value.shape
        is_usual = _have_usual_layout(*shapes, enable_gqa)
        if not is_usual:
            _check(*operands)
        leading = shapes[0][:2] if is_usual else _leading_shape(*shapes, enable_gqa)
        pairs = (*leading, shapes[0][-2], shapes[1][-2])
        mods, states = mods_and_states(attn_mask, is_causal, pairs, query)
        inputs: tuple[Any, ...] = operands if is_usual else _in_usual_layout(*operands, leading)
        inputs += (checked_scale(OP, scale, shapes[0][-1]),)
        if is_plain and states is None and dropout_p == 0:
            output = attend_dense(OP, mods, *inputs)
        else:
            inputs += states, BLOCK, BLOCK
            if dropout_p != 0:
                require_probability(OP, dropout_p)
                inputs += dropout_seed(query), float(dropout_p)
            output = attend(OP, mods, inputs, 1)[0]
    except Exception:
        name_fault(_check, *operands)
        raise
    return output if is_usual else output.reshape(*pairs[:-1], shapes[2][-1])


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        require_tensor(OP, name, tensor)
        if tensor.dim() < 2:
            shape = list(tensor.shape)
            raise ValueError(f"{OP}: {name} must be [..., length, dimension], got shape {shape}")
        if tensor.dtype not in WIDE_FLOATS:
            raise wrong_dtype(OP, name, tensor.dtype, WIDE_FLOATS)
        if tensor.device != query.device:
            raise on_another_device(OP, name, tensor, query.device)


def _have_usual_layout(
    query: torch.Size, key: torch.Size, value: torch.Size, enable_gqa: bool
) -> bool:
    """Whether the kernels take the operands as they are."""
    return (
        len(query) == len(key) == len(value) == 4
        and query[0] == key[0] == value[0]
        and key[1] == value[1]
        and (query[1] == key[1] or (enable_gqa and query[1] > key[1]))
    )


def _leading_shape(
    query: torch.Size, key: torch.Size, value: torch.Size, enable_gqa: bool
) -> tuple[int, ...]:
    """The output's sizes before the queries."""
    operands = query, key, value
    rank = max([len(shape) for shape in operands])
    rows = [[1] * (rank - len(shape)) + list(shape[:-2]) for shape in operands]
    if enable_gqa and rank > 2:
        heads = rows[0][-1]
        for row in rows[1:]:
            row[-1] = heads if row[-1] != 0 and heads % row[-1] == 0 else row[-1]
    leading = []
    for sizes in zip(*rows, strict=True):
        others = [size for size in sizes if size != 1]
        if any(size != others[0] for size in others):
            advice = "" if enable_gqa else ". For fewer key heads, pass enable_gqa=True"
            raise ValueError(
                f"{OP}: the leading dimensions of query, key and value must broadcast, got shapes "
                f"{list(query)}, {list(key)} and {list(value)}{advice}"
            )
        leading.append(others[0] if others else 1)
    return tuple(leading)


def _in_usual_layout(
    query: Tensor, key: Tensor, value: Tensor, leading: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """The last of the `leading` dimensions is the heads, and the others become one batch."""
    *batch, heads = leading or (1,)

    def heads_of(tensor: Tensor) -> int:
        return tensor.size(-3) if tensor.dim() > 2 else 1

    def with_heads(tensor: Tensor, count: int) -> Tensor:
        if heads_of(tensor) not in (1, count):
            tensor = tensor.repeat_interleave(count // heads_of(tensor), -3)
        shape = count, *tensor.shape[-2:]
        return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape)

    # The kernels share a key head among query heads, but only with a value head of its own.
    key_heads = heads_of(key) if heads_of(key) == heads_of(value) else heads
    return with_heads(query, heads), with_heads(key, key_heads), with_heads(value, key_heads)
