"""Selects sequences, heads and rows of a block mask, and shows its mask the original indices."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._bounds import within_bounds
from ._tracer import MaskMod

_DIMENSIONS = ("batch", "head", "query block")


class Selection(NamedTuple):
    picked: slice | Tensor
    original: Callable[[Tensor], Tensor]  # From a position in the result to the one it came from.


def selections(index: Any, states: Tensor) -> list[Selection]:
    """One for each of the first three dimensions of `states`."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > 3:
        raise IndexError(
            f"BlockMask: only the batch, the heads and the query blocks take an index, "
            f"got {len(parts)} indices"
        )
    if sum(isinstance(part, Tensor) and part.numel() > 1 for part in parts) > 1:
        raise IndexError("BlockMask: only one index may be a tensor of several elements")
    parts = (*parts, *[slice(None)] * (3 - len(parts)))
    return [
        _selection(_DIMENSIONS[dim], part, states.size(dim), states.device)
        for dim, part in enumerate(parts)
    ]


def _selection(name: str, index: Any, size: int, device: torch.device) -> Selection:
    if isinstance(index, Tensor):
        picked = _checked_tensor(name, index, size).to(device)
        return Selection(picked, lambda position: picked[position.clamp(max=picked.size(0) - 1)])
    if isinstance(index, (int, numbers.Integral)) and not isinstance(index, bool):
        _require_inside(name, int(index), size)
        index = slice(int(index) % size, int(index) % size + 1)
    if not isinstance(index, slice):
        raise TypeError(f"BlockMask: an index must be an int, a slice or a tensor, got {index!r}")
    span = range(size)[index]  # Older versions of Dynamo lack slice.indices.
    start, stop, step = span.start, span.stop, span.step
    if step < 0:
        raise ValueError(f"BlockMask: the step of a slice must be positive, got {step}")
    if (start, stop, step) == (0, size, 1):
        return Selection(index, lambda position: position)
    # A single sequence or head is broadcast, so every position stands for it.
    stride = step if start + step < stop else 0
    return Selection(slice(start, stop, step), lambda position: position * stride + start)


def _checked_tensor(name: str, index: Tensor, size: int) -> Tensor:
    if index.dtype not in (torch.int32, torch.int64) or index.dim() > 1:
        raise TypeError(
            "BlockMask: a tensor as an index must be int32 or int64 with at most one dimension, "
            f"got {index.dtype} of shape {tuple(index.shape)}"
        )
    if index.is_cpu and not torch.compiler.is_compiling():  # This error can name the dimension.
        for value in index.reshape(-1).tolist():
            _require_inside(name, value, size)
    index = within_bounds("block mask index", index.reshape(-1), -size, size - 1)
    return torch.where(index < 0, index + size, index)


def _require_inside(name: str, index: int, size: int) -> None:
    if not -size <= index < size:
        raise IndexError(f"BlockMask: a {name} index must be in [{-size}, {size}), got {index}")


def selected_queries(rows: slice | Tensor, count: int, queries: int, block: int) -> int:
    """The length of `count` selected rows. Those that a tensor picks count as whole."""
    if isinstance(rows, Tensor) or count == 0:
        return count * block
    last = (rows.start or 0) + (count - 1) * (rows.step or 1)
    return (count - 1) * block + min(block, queries - last * block)


def selected_mask(mask_mod: MaskMod, chosen: list[Selection], block: int) -> MaskMod:
    batch, head, row = [selection.original for selection in chosen]

    def sliced_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        rows = q // block
        return mask_mod(batch(b), head(h), q + (row(rows) - rows) * block, k)

    return sliced_mask
