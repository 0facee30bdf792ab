"""Remembers what torch's own block masks convert to, since that costs more than a small call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchkeel._library import are_transforms_active, is_observed

from ._block_mask import BlockMask, noop_mask


class _Conversion(NamedTuple):
    lists: list[Tensor]  # Holding them keeps their ids from being reused.
    stamp: tuple[Any, ...]
    states: Tensor
    seq_lengths: tuple[int, int]
    block_size: tuple[int, int]


_conversions = WeakIdKeyDictionary()


def converted(mask: Any) -> BlockMask:
    """`BlockMask.from_torch(mask)`, with the last call's states if nothing has changed."""
    if torch.compiler.is_compiling():
        return BlockMask.from_torch(mask)
    given = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    lists = [tensor for tensor in given if tensor is not None]
    if not _can_remember(lists):
        return BlockMask.from_torch(mask)
    stamp = (
        [(id(tensor), tensor._version, tensor.data_ptr()) for tensor in lists],
        mask.seq_lengths,
        mask.BLOCK_SIZE,
        # Another stream would not wait for the states to be written.
        torch.cuda.current_stream(lists[0].get_device()) if lists[0].is_cuda else None,
    )
    known = _conversions.get(mask)  # type: ignore[no-untyped-call]
    if known is not None and known.stamp == stamp:
        mask_mod = noop_mask if mask.mask_mod is None else mask.mask_mod
        return BlockMask._from_states(known.states, known.seq_lengths, known.block_size, mask_mod)
    result = BlockMask.from_torch(mask)
    _conversions[mask] = _Conversion(
        lists, stamp, result.states, result.seq_lengths, result.BLOCK_SIZE
    )
    return result


def _can_remember(lists: list[Tensor]) -> bool:
    if not lists or is_observed(*lists) or are_transforms_active():
        return False
    if any(tensor.is_inference() for tensor in lists):  # They do not count their changes.
        return False
    # A CUDA graph must hold the conversion, so that a replay reads the lists again.
    return not (lists[0].is_cuda and torch.cuda.is_current_stream_capturing())
