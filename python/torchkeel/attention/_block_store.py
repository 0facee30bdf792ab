"""Holds a mask's blocks as states or as lists, and follows what is written to either.

No counter sees a write through `.data`, by a custom kernel or by the replay of a CUDA graph. So
once the caller has the lists, they are read again for every use.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._block_lists import FULL, PARTIAL, BlockLists, list_of, states_of


class BlockStore:
    is_lent = False  # Whether the caller has had the blocks, and so may have written to them.

    def __init__(self, blocks: Tensor | BlockLists, columns: int, separates_full: bool) -> None:
        self.separates_full = separates_full  # Otherwise there is no list of full blocks.
        self._columns = columns
        self._states = None if isinstance(blocks, BlockLists) else blocks
        self._lists = blocks if isinstance(blocks, BlockLists) else None
        self._has_lent_states = False
        # While the caller has both forms: what the lists said when the states were last updated.
        self._listed: Tensor | None = None

    def leading_shape(self) -> torch.Size:
        """The dimensions before the rows."""
        return self.read().shape[:-2] if self._lists is None else self._lists.counts.shape[:-1]

    def read(self) -> Tensor:
        """The present states, which must not be written."""
        if self._lists is None:
            assert self._states is not None
            return self._states
        return self._merged(states_of(self._lists, self._columns))

    def lend_states(self) -> Tensor:
        """The present states, always in the same tensor, so that a write to it counts."""
        if torch.compiler.is_compiling():
            self.is_lent = True
            return self.read()
        if self._lists is not None:
            listed = states_of(self._lists, self._columns)
            if self._states is None:
                self._states = listed.clone()
            else:
                # Looking at the states must not count as changing a tensor that autograd has saved.
                with torch.inference_mode(self._states.is_inference()):
                    self._states.data.copy_(self._merged(listed))
            self._listed = listed
        assert self._states is not None
        self._has_lent_states = self.is_lent = True
        return self._states

    def lend_lists(self) -> BlockLists:
        """The lists of each row, always in the same tensors, so that a write to them counts."""
        if self._lists is None:
            states, self.is_lent = self.read(), True
            self._lists = BlockLists(*list_of(states == PARTIAL), *self._list_of(states, FULL))
            if self._has_lent_states:
                self._listed = states.clone()
            else:
                self._states = None
        return self._lists

    def transposed_list(self, state: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The list of each column's blocks in `state`. It follows from the others."""
        return self._list_of(self.read().mT, state)

    def to(self, device: torch.device | str | int) -> BlockStore:
        if self._lists is None or self._states is not None:
            return BlockStore(self.read().to(device), self._columns, self.separates_full)
        counts, indices, full_counts, full_indices = self._lists
        full = [None if part is None else part.to(device) for part in (full_counts, full_indices)]
        lists = BlockLists(counts.to(device), indices.to(device), *full)
        return BlockStore(lists, self._columns, self.separates_full)

    def _merged(self, listed: Tensor) -> Tensor:
        """The blocks that have changed in the lists, and the states of all others."""
        if self._states is None or self._listed is None:
            return listed
        return torch.where(listed == self._listed, self._states, listed)

    def _list_of(self, states: Tensor, state: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        return (
            (None, None) if state == FULL and not self.separates_full else list_of(states == state)
        )
