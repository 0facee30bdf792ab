"""The block mask: a state for each block, and the mask that decides within partial ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import checked_pair, checked_size
from torchkeel._internals import pytree

from ._block_lists import EMPTY, FULL, PARTIAL, BlockLists, block_count, require_list, require_lists
from ._block_store import BlockStore
from ._checks import block_size_pair, on_another_device, require_callable
from ._pictures import as_lines, pooled
from ._shared_blocks import Origin, states_for
from ._slicing import selected_mask, selected_queries, selections
from ._tracer import MaskMod

DEFAULT_BLOCK_SIZE = 128


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    """Keeps every pair."""
    return batch.new_ones((), dtype=torch.bool)


class BlockMask:
    """Says which blocks of the score matrix are empty, partial or full.

    Make one with `create_block_mask` or `BlockMask.from_kv_blocks`. The kernels read `states`, a
    uint8 tensor of `[batch, heads, query blocks, key blocks]` that is 0 where a block is skipped,
    1 where `mask_mod` decides and 2 where every pair is kept. torch's lists of blocks say the same
    in another form. A write to the states or to the `kv` lists changes the mask.
    """

    seq_lengths: tuple[int, int]
    BLOCK_SIZE: tuple[int, int]
    mask_mod: MaskMod
    _blocks: BlockStore
    _origin: Origin | None = None  # Only where the blocks may not hold for every call.
    # They order the additions of one of torch's back ends, and mean nothing to the kernels here.
    dq_write_order = dq_write_order_full = dq_kv_order = dq_kv_order_spt = None

    def __init__(
        self,
        seq_lengths: tuple[int, int],
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        q_num_blocks: Tensor | None = None,
        q_indices: Tensor | None = None,
        full_q_num_blocks: Tensor | None = None,
        full_q_indices: Tensor | None = None,
        BLOCK_SIZE: int | tuple[int, int] = (DEFAULT_BLOCK_SIZE, DEFAULT_BLOCK_SIZE),
        mask_mod: MaskMod = noop_mask,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | None = None,
        dq_kv_order_spt: bool | None = None,
    ) -> None:
        """Takes torch's arguments. The `q` lists follow from the others; `dq_*` are ignored."""
        lists = BlockLists(kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        require_lists(lists)
        require_callable("BlockMask", mask_mod)
        queries, keys = self.seq_lengths = checked_pair("BlockMask", "seq_lengths", seq_lengths)
        self.BLOCK_SIZE = block_size_pair("BlockMask", BLOCK_SIZE)
        self.mask_mod = mask_mod
        rows = block_count(queries, self.BLOCK_SIZE[0])
        if kv_indices.size(-2) != rows:
            raise ValueError(
                f"BlockMask: {queries} queries in blocks of {self.BLOCK_SIZE[0]} need "
                f"{rows} rows of blocks, got {kv_indices.size(-2)}"
            )
        columns = block_count(keys, self.BLOCK_SIZE[1])
        self._blocks = BlockStore(lists, columns, separates_full=full_kv_indices is not None)

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: int | tuple[int, int] = DEFAULT_BLOCK_SIZE,
        mask_mod: MaskMod | None = None,
        seq_lengths: tuple[int, int] | None = None,
        compute_q_blocks: bool = True,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | bool | None = None,
    ) -> BlockMask:
        """From the partial and the full key blocks of each row, listed in any order."""
        query_block, key_block = block_size_pair("BlockMask", BLOCK_SIZE)
        if seq_lengths is None:
            require_list(kv_indices)
            rows, columns = (0, 0, *kv_indices.shape)[-2:]
            seq_lengths = rows * query_block, columns * key_block
        return cls(
            seq_lengths,
            kv_num_blocks,
            kv_indices,
            full_kv_num_blocks,
            full_kv_indices,
            BLOCK_SIZE=(query_block, key_block),
            mask_mod=noop_mask if mask_mod is None else mask_mod,
        )

    @classmethod
    def from_torch(cls, mask: Any) -> BlockMask:
        """From torch's own BlockMask. The two share their `kv` lists."""
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        # Every call with torch's mask comes here, and the kernels check the shapes anyway.
        queries, keys = mask.seq_lengths
        block_size = block_size_pair("BlockMask", mask.BLOCK_SIZE)
        columns = block_count(keys, block_size[1])
        blocks = BlockStore(BlockLists(*lists), columns, separates_full=lists[3] is not None)
        mask_mod = noop_mask if mask.mask_mod is None else mask.mask_mod
        return cls._from_blocks(blocks, (queries, keys), block_size, mask_mod)

    def to_torch(self) -> Any:
        """The same mask as torch's own BlockMask, with four dimensions."""
        from torch.nn.attention import flex_attention  # It imports Dynamo, which takes seconds.

        # torch's kernels need lists of a fixed dtype and width, which given ones may not have.
        mask = self._with_states(self._four_dimensions(), self.seq_lengths, self.mask_mod)
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        return flex_attention.BlockMask.from_kv_blocks(
            *lists, self.BLOCK_SIZE, self.mask_mod, self.seq_lengths
        )

    def as_tuple(self, flatten: bool = True) -> tuple[Any, ...]:
        """The attributes, in the order of the installed torch."""
        return tuple(self.to_torch().as_tuple(flatten))

    @classmethod
    def _from_states(
        cls,
        states: Tensor,
        seq_lengths: tuple[int, int],
        block_size: tuple[int, int],
        mask_mod: MaskMod,
        separates_full: bool = True,
    ) -> BlockMask:
        blocks = BlockStore(states, states.size(-1), separates_full)
        return cls._from_blocks(blocks, seq_lengths, block_size, mask_mod)

    @classmethod
    def _from_blocks(
        cls,
        blocks: BlockStore,
        seq_lengths: tuple[int, int],
        block_size: tuple[int, int],
        mask_mod: MaskMod,
    ) -> BlockMask:
        mask = object.__new__(cls)
        mask._blocks = blocks
        mask.seq_lengths = seq_lengths
        mask.BLOCK_SIZE = block_size
        mask.mask_mod = mask_mod
        return mask

    def _with_states(
        self, states: Tensor, seq_lengths: tuple[int, int], mask_mod: MaskMod
    ) -> BlockMask:
        separates_full = self._blocks.separates_full
        mask = self._from_states(states, seq_lengths, self.BLOCK_SIZE, mask_mod, separates_full)
        return self._passing_origin_to(mask)

    def _passing_origin_to(self, mask: BlockMask) -> BlockMask:
        if self._origin is not None:
            formula = mask.mask_mod if self._is_as_made(self._origin) else None
            mask._origin = Origin(*self._origin[:-1], formula)
        return mask

    def _is_as_made(self, origin: Origin) -> bool:
        return origin.formula is self.mask_mod and not self._blocks.is_lent

    def _states_for(self, query: Tensor) -> Tensor | None:
        """The states in four dimensions, or None if `mask_mod` has to decide alone."""
        states, origin = self._four_dimensions(), self._origin
        if states.device != query.device:
            raise on_another_device("flex_attention", "block_mask", states, query.device)
        if origin is not None and not (origin.is_traced or torch.compiler.is_dynamo_compiling()):
            origin = self._origin = origin.traced()
        if origin is None:
            return states
        return states_for(origin, states, query, self._is_as_made(origin))

    def _four_dimensions(self) -> Tensor:
        states = self._blocks.read()
        while states.ndim < 4:
            states = states.unsqueeze(0)
        return states

    def __getitem__(self, index: Any) -> BlockMask:
        """Selects sequences, heads and rows of blocks. An int keeps its dimension.

        The result's `mask_mod` shows this one's the indices from before the selection.
        """
        states, block = self._four_dimensions(), self.BLOCK_SIZE[0]
        chosen = selections(index, states)
        for dim, selection in enumerate(chosen):
            states = states[(slice(None),) * dim + (selection.picked,)]
        queries = selected_queries(chosen[2].picked, states.size(2), self.seq_lengths[0], block)
        mask_mod = selected_mask(self.mask_mod, chosen, block)
        return self._with_states(states, (queries, self.seq_lengths[1]), mask_mod)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """The upper left corner. It is right if `mask_mod` does not depend on the lengths."""
        queries = checked_size("BlockMask", "a length", new_q_len)
        keys = checked_size("BlockMask", "a length", new_kv_len)
        if queries > self.seq_lengths[0] or keys > self.seq_lengths[1]:
            raise ValueError(
                f"BlockMask: new lengths must be at most {self.seq_lengths}, got {queries, keys}"
            )
        rows = block_count(queries, self.BLOCK_SIZE[0])
        columns = block_count(keys, self.BLOCK_SIZE[1])
        corner = self._blocks.read()[..., :rows, :columns]
        return self._with_states(corner, (queries, keys), self.mask_mod)

    # As in torch, these three are for callers to give to `register_pytree_node`.
    def _flatten(self) -> tuple[tuple[Tensor], tuple[Any, ...]]:
        return (self.states,), (self.seq_lengths, self.BLOCK_SIZE, self.mask_mod, self._origin)

    def _flatten_with_keys(self) -> tuple[tuple[tuple[Any, Tensor]], tuple[Any, ...]]:
        return ((pytree.GetAttrKey("states"), self.states),), self._flatten()[1]

    @classmethod
    def _unflatten(cls, leaves: Iterable[Tensor], context: tuple[Any, ...]) -> BlockMask:
        (states,) = leaves
        mask = cls._from_states(states, *context[:3])
        mask._origin, mask._blocks.is_lent = context[3], True
        return mask

    @property
    def states(self) -> Tensor:
        return self._blocks.lend_states()

    @states.setter
    def states(self, states: Tensor) -> None:
        self._blocks = BlockStore(states, states.size(-1), self._blocks.separates_full)
        self._blocks.lend_states()  # The caller still has them.

    kv_num_blocks = property(lambda self: self._blocks.lend_lists().counts)
    kv_indices = property(lambda self: self._blocks.lend_lists().indices)
    full_kv_num_blocks = property(lambda self: self._blocks.lend_lists().full_counts)
    full_kv_indices = property(lambda self: self._blocks.lend_lists().full_indices)
    q_num_blocks = property(lambda self: self._blocks.transposed_list(PARTIAL)[0])
    q_indices = property(lambda self: self._blocks.transposed_list(PARTIAL)[1])
    full_q_num_blocks = property(lambda self: self._blocks.transposed_list(FULL)[0])
    full_q_indices = property(lambda self: self._blocks.transposed_list(FULL)[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._blocks.leading_shape(), *self.seq_lengths)

    def numel(self) -> int:
        return math.prod(self.shape)

    def sparsity(self) -> float:
        """The percentage of the blocks that are skipped."""
        states = self._blocks.read()
        blocks = states.numel()
        return 100 * (1 - int(torch.count_nonzero(states)) / blocks) if blocks else 0.0

    def to_dense(self) -> Tensor:
        """An int32 for each block: 0 if it is empty, and 1 if not."""
        return (self._blocks.read() != EMPTY).to(torch.int32)

    def to_string(self, grid_size: int | tuple[int, int] = (20, 20), limit: int = 4) -> str:
        """Draws the first `limit` heads in at most `grid_size` cells, or -1 for one a block."""
        kept = (self._blocks.read() != EMPTY).cpu()
        rows, columns = kept.shape[-2:]
        if grid_size != -1:
            rows, columns = block_size_pair("to_string", grid_size, "grid_size")
        pictures = []
        for count, index in enumerate(itertools.product(*map(range, kept.shape[:-2]))):
            if count == limit:
                pictures.append("...\nRaise limit, or index the mask, to see the others")
                break
            lines = as_lines(pooled(kept[index], rows, columns))
            pictures.append("\n".join([str(index), *lines, ""]))
        return "\n".join(pictures)

    def to(self, device: torch.device | str | int) -> BlockMask:
        """A copy on `device`. The tensors that `mask_mod` captures stay where they are."""
        blocks = self._blocks.to(device)
        mask = self._from_blocks(blocks, self.seq_lengths, self.BLOCK_SIZE, self.mask_mod)
        return self._passing_origin_to(mask)

    def __str__(self) -> str:
        picture = self.to_string().strip()
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%, \n{picture}\n)"

    def __repr__(self) -> str:
        name = getattr(self.mask_mod, "__name__", self.mask_mod)
        return (
            f"BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}, "
            f"sparsity={self.sparsity():.2f}%, mask_mod={name})"
        )
