"""The checks of the tensors that flash-attn's functions take, in their names and layouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import positive_size, require_tensor, wrong_dtype
from torchkeel._library import WIDE_FLOATS
from torchkeel.attention._checks import on_another_device
from torchkeel.attention._scales import FLOAT8

DENSE = ("batch", "seqlen", "heads", "head_dim")
PACKED = ("tokens", "heads", "head_dim")
PAGED = ("pages", "page_size", "heads", "head_dim")

_FLOATS = (*WIDE_FLOATS, *FLOAT8)
_INDEX_DTYPES = (torch.int32, torch.int64)


def require_operand(
    op: str, name: str, tensor: Tensor, layout: tuple[str, ...], query: Tensor
) -> None:
    require_tensor(op, name, tensor)
    if tensor.dim() != len(layout):
        raise wrong_layout(op, name, tensor, layout)
    if tensor.dtype not in _FLOATS:
        raise wrong_dtype(op, name, tensor.dtype, _FLOATS)
    if tensor.device != query.device:
        raise on_another_device(op, name, tensor, query.device)


def require_operands(
    op: str, q: Tensor, k: Tensor, v: Tensor, layout: tuple[str, ...], key_layout: tuple[str, ...]
) -> None:
    require_operand(op, "q", q, layout, q)
    require_operand(op, "k", k, key_layout, q)
    require_operand(op, "v", v, key_layout, q)


def require_indices(
    op: str, name: str, tensor: Any, device: torch.device, *shape: int | str
) -> None:
    """A size that is given as a word may be any."""
    require_tensor(op, name, tensor)
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or any(not isinstance(b, str) and a != b for a, b in sizes):
        raise wrong_layout(op, name, tensor, shape)
    if tensor.dtype not in _INDEX_DTYPES:
        raise wrong_dtype(op, name, tensor.dtype, _INDEX_DTYPES)
    if tensor.device != device:
        raise on_another_device(op, name, tensor, device)


def sequence_count(op: str, name: str, boundaries: Tensor, device: torch.device) -> int:
    require_indices(op, name, boundaries, device, "sequences + 1")
    if boundaries.size(0) == 0:
        raise ValueError(f"{op}: {name} must start with 0, got an empty tensor")
    return boundaries.size(0) - 1


def unpacked(
    op: str, name: str, packed: Tensor, layout: tuple[str, ...], count: int
) -> tuple[Tensor, ...]:
    """The `count` tensors of this layout that are stacked just before the heads."""
    require_tensor(op, name, packed)
    if packed.dim() != len(layout) + 1 or packed.size(-3) != count:
        raise wrong_layout(op, name, packed, (*layout[:-2], count, *layout[-2:]))
    return packed.unbind(-3)


def split_heads(op: str, qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    """The queries, keys and values, which are stacked, or else lie side by side along the heads."""
    require_tensor(op, "qkv", qkv)
    if qkv.dim() != len(DENSE) or num_heads_q is None:
        return unpacked(op, "qkv", qkv, DENSE, 3)
    other_heads = qkv.size(2) - positive_size(op, "num_heads_q", num_heads_q)
    if other_heads < 2 or other_heads % 2 != 0:
        layout = "batch", "seqlen", f"{num_heads_q} + 2 * key_heads", "head_dim"
        raise wrong_layout(op, "qkv", qkv, layout)
    return qkv.split_with_sizes([num_heads_q, other_heads // 2, other_heads // 2], 2)


def wrong_layout(op: str, name: str, tensor: Tensor, layout: tuple[int | str, ...]) -> ValueError:
    wanted = ", ".join(map(str, layout))
    return ValueError(f"{op}: {name} must be [{wanted}], got shape {list(tensor.shape)}")
