"""Converts between block states and torch's lists of blocks. Nothing here synchronises."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._library import needs_dispatch

from ._bounds import within_bounds

# keel::attention::BlockState.
EMPTY, PARTIAL, FULL = 0, 1, 2

_READ_INTO = _native.kernel("_read_block_lists_into")


class BlockLists(NamedTuple):
    """For each row of blocks: how many are listed, and their columns followed by unused entries."""

    counts: Tensor
    indices: Tensor
    full_counts: Tensor | None
    full_indices: Tensor | None

    def pairs(self) -> list[tuple[int, Tensor, Tensor]]:
        """The state that each list gives its blocks, with its counts and its indices."""
        pairs = [(PARTIAL, self.counts, self.indices)]
        if self.full_counts is not None and self.full_indices is not None:
            pairs.append((FULL, self.full_counts, self.full_indices))
        return pairs


def block_count(length: int, block: int) -> int:
    return (length + block - 1) // block


def list_of(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen columns in ascending order, and then the others."""
    indices = torch.argsort(chosen.to(torch.uint8), dim=-1, descending=True, stable=True)
    counts = chosen.sum(dim=-1, dtype=torch.int32)
    return counts.contiguous(), indices.to(torch.int32, memory_format=torch.contiguous_format)


def require_lists(lists: BlockLists) -> None:
    if (lists.full_counts is None) != (lists.full_indices is None):
        raise ValueError("BlockMask: full_kv_num_blocks and full_kv_indices go together")
    for _, counts, indices in lists.pairs():
        require_list(counts)
        require_list(indices)
        if indices.is_floating_point():
            raise TypeError(f"BlockMask: block indices must be integers, got {indices.dtype}")
    if not 2 <= lists.indices.dim() <= 4:
        shape = tuple(lists.indices.shape)
        raise ValueError(f"BlockMask: kv_indices must have 2 to 4 dimensions, got {shape}")
    rows = lists.counts.shape
    for _, counts, indices in lists.pairs():
        if counts.shape != rows or indices.shape[:-1] != rows:
            raise ValueError(
                f"BlockMask: block counts and indices must have shapes {tuple(rows)} and "
                f"{(*rows, '*')}, got {tuple(counts.shape)} and {tuple(indices.shape)}"
            )


def require_list(blocks: object) -> None:
    if not isinstance(blocks, Tensor):
        got = type(blocks).__name__
        raise TypeError(f"BlockMask: block counts and indices must be tensors, got {got}")


def states_of(lists: BlockLists, columns: int) -> Tensor:
    """The lists may be in any order. A listed block that does not exist holds no pairs."""
    if torch.compiler.is_compiling() or needs_dispatch(None, *lists):
        return _scattered(lists, columns)
    states = lists.counts.new_empty((*lists.counts.shape, columns), dtype=torch.uint8)
    _native.call(_READ_INTO, *map(_readable, lists), states)
    return states


def _readable(part: Tensor | None) -> Tensor | None:
    if part is None:
        return None
    return (part if part.dtype is torch.int32 else part.long()).contiguous()


def _scattered(lists: BlockLists, columns: int) -> Tensor:
    """The same from torch's operators, which a compiler can fuse but which are slow one by one."""
    # Entries that do not count land in one more column.
    states = lists.counts.new_full((*lists.counts.shape, columns + 1), EMPTY, dtype=torch.uint8)
    for state, counts, indices in lists.pairs():
        width = indices.size(-1)
        counts = within_bounds("block count", counts, 0, width) if width else counts
        listed = torch.arange(width, device=indices.device) < counts.unsqueeze(-1)
        # The bounds are those of src/attention/block_list_arguments.h.
        indices = torch.where(listed, indices.long(), -1)
        indices = within_bounds("block column", indices, -1, max(columns, width))
        listed = (indices >= 0) & (indices < columns)
        states = states.scatter(-1, torch.where(listed, indices, columns), state)
    return states[..., :columns].contiguous()
