"""One rank's part of a context-parallel call: the keys it needs, and its kernels' arguments."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchkeel._internals import process_group_named
from torchkeel._ranks.agreement import is_capturing
from torchkeel.attention import _operators
from torchkeel.attention._block_lists import EMPTY, block_count
from torchkeel.attention._block_mask import DEFAULT_BLOCK_SIZE
from torchkeel.attention._tracer.nodes import reads_leaf

from .exchange import Exchange
from .layout import SequenceLayout, layout_of
from .routes import Step, route, shared

# A step reads and writes the float32 output once, which this many keys make a few per cent of it.
_KEYS_PER_STEP = 32768
# Nothing hides the last return of gradients, so it should be a small part of the whole.
_FEWEST_STEPS = 4
_SURVEY_BYTES = 2**26  # A survey takes a byte for each pair of blocks, and so many at a time.
_MOST_REMEMBERED = 64

# What this rank needs under masks that read nothing but positions.
_remembered: dict[tuple[Any, ...], Tensor] = {}
# A CUDA graph reads their positions for as long as it is replayed.
_captured_layouts: dict[int, SequenceLayout] = {}


class Positions(NamedTuple):
    """The captures through which the modifications learn where a kernel's tokens lie."""

    queries: Any  # The int32 position of each in the whole sequence.
    keys: Any
    query_starts: Any = None  # The boundaries of packed documents among those.
    key_starts: Any = None


class Arguments(NamedTuple):
    """Those of the operator."""

    program: str
    captures: list[Tensor]
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    block_states: Tensor | None  # Of the whole sequence.
    query_block: int
    key_block: int
    dropout_seed: Tensor | None
    dropout_p: float
    cu_seq: Tensor | None
    places: list[int]  # Which capture stands in for each of the `Positions`, or -1.
    layout: Tensor | None  # As `layout_of` takes it.
    key_layout: Tensor | None
    keys: int  # In the whole sequence.
    steps: int | None
    group: Any  # Its name.
    is_agreed: bool  # Whether the ranks have compared their arguments.

    @property
    def travelling_block(self) -> int:
        """Keys travel in whole tiles, which are what a kernel can skip."""
        return self.key_block or DEFAULT_BLOCK_SIZE

    def needs_shape(self) -> tuple[int, int]:
        ranks = process_group_named(self.group).size()
        return ranks, block_count(self.keys, self.travelling_block)


class Call:
    def __init__(self, arguments: Arguments) -> None:
        self.arguments = x = arguments
        self.group: dist.ProcessGroup = process_group_named(x.group)
        self.layout = layout_of(x.layout, x.query.size(2), self.group.size())
        self.key_layout = layout_of(x.key_layout, x.key.size(2), self.group.size())
        if is_capturing():
            _captured_layouts.update({id(each): each for each in (self.layout, self.key_layout)})
        self._rank, self._device = self.group.rank(), x.query.device
        self._queries = self.layout._positions(self._rank, self._device)
        self._query_starts = self._starts(self._queries)
        self._states = x.block_states
        if self._states is not None:
            self._states = _blocks_at(self._states, 2, self._queries, x.query_block)

    def needs(self) -> Tensor:
        """For each rank and block of keys, whether any of the rank's queries keeps one of them."""
        x = self.arguments
        is_dense = not x.program and x.block_states is None and x.cu_seq is None
        # A CUDA graph cannot wait for the answer, which could also change between its replays.
        if is_dense or x.keys == 0 or self.group.size() == 1 or is_capturing():
            return torch.ones(x.needs_shape(), dtype=torch.bool, device="cpu")
        if self._states is not None:
            return shared((self._states != EMPTY).any(dim=(0, 1, 2)), self.group)
        if x.cu_seq is not None or len(x.captures) > sum(place >= 0 for place in x.places):
            return shared(self._survey(), self.group)
        key = x.program, *x.places, *x.query.shape[:2], x.keys, self.layout, self._rank
        if (own := _remembered.get(key)) is None:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            own = _remembered[key] = self._survey().cpu()
        return shared(own, self.group)

    def _survey(self) -> Tensor:
        x, block = self.arguments, self.arguments.travelling_block
        keys = torch.arange(x.keys, dtype=torch.int32, device=self._device)
        names, blocks = ("batch", "head"), block_count(x.keys, block)
        batch, heads = (
            size if x.program and reads_leaf(x.program, name) else 1
            for name, size in zip(names, x.query.shape, strict=False)
        )
        rows = max(_SURVEY_BYTES // max(batch * heads * blocks, 1), 1) * block
        needed, zero = keys.new_zeros(blocks, dtype=torch.bool), keys.new_zeros(1)
        for first in range(0, len(self._queries), rows):
            queries = self._queries[first : first + rows]
            captures = self._captures(Positions(queries, keys, zero, zero))
            shape = [batch, heads, len(queries), x.keys]
            states = _operators.classify_blocks(
                x.program, captures, shape, block, block, keys.device
            )
            is_kept = (states != EMPTY).any(dim=(0, 1))
            if x.cu_seq is not None:
                (low, high), (key_low, key_high) = (
                    _documents_of_blocks(tokens, block, x.cu_seq) for tokens in (queries, keys)
                )
                is_kept &= (low[:, None] <= key_high) & (key_low <= high[:, None])
            needed |= is_kept.any(0)
        return needed

    def exchange(self, needs: Tensor) -> Exchange:
        x = self.arguments
        width = _width(self.key_layout, x.steps, x.key_block)
        steps = route(needs, x.travelling_block, self.key_layout, width, self._rank, self._device)
        return Exchange(x.key, x.value, steps, self.group)

    def forward(self, step: Step | None, key: Tensor, value: Tensor) -> list[Tensor]:
        """The output, the LSE and its residual, over the keys of one step."""
        output, lse, saved = _operators.dispatch_forward(*self._inputs(step, key, value), False)
        return [self._in_rows(tensor) for tensor in (output, lse, saved[0])]

    def backward(
        self, step: Step | None, key: Tensor, value: Tensor, merged: list[Any], trainable: list[int]
    ) -> list[Tensor]:
        """Given the merged results and their gradients, a step yields its keys' exact share."""
        output, lse, residual, *upstream = (x if x is None else self._as_packed(x) for x in merged)
        gradients = _operators.dispatch_backward(
            *self._inputs(step, key, value), (output, lse, [residual], *upstream), trainable
        )
        return [*map(self._in_rows, gradients[:3]), *gradients[3:]]

    def _inputs(
        self, step: Step | None, key: Tensor, value: Tensor
    ) -> tuple[str, list[Tensor], _operators.Fields]:
        """The program, its captures and the inputs, which both passes take."""
        x, states, seed = self.arguments, self._states, self.arguments.dropout_seed
        keys = step.positions if step else self.key_layout._positions(self._rank, self._device)
        positions = Positions(self._queries, keys, self._query_starts, self._starts(keys))
        if states is not None:
            states = _blocks_at(states, 3, keys, x.key_block)
        if seed is not None:  # Ranks are often seeded alike, and must still drop different pairs.
            seed = seed + ((step.number if step else 0) * self.group.size() + self._rank)
        tensors = map(self._as_packed, (x.query, key, value))
        dense = *tensors, x.scale, states, x.query_block, x.key_block, seed, x.dropout_p
        return x.program, self._captures(positions), _operators.completed(dense + positions[2:])

    def _captures(self, positions: Positions) -> list[Tensor]:
        by_place = dict(zip(self.arguments.places, positions, strict=True))
        return [by_place.get(place, x) for place, x in enumerate(self.arguments.captures)]

    def _starts(self, positions: Tensor) -> Tensor | None:
        """Positions ascend, so the tokens of each document lie together among them."""
        if (cu_seq := self.arguments.cu_seq) is None:
            return None
        return torch.searchsorted(positions, cu_seq.contiguous(), out_int32=True)

    def _as_packed(self, tensor: Tensor) -> Tensor:
        """Packed documents run in the layouts of `varlen_attn`."""
        if self.arguments.cu_seq is None:
            return tensor
        return tensor[0].transpose(0, 1) if tensor.dim() == 4 else tensor[0]

    def _in_rows(self, tensor: Tensor) -> Tensor:
        if self.arguments.cu_seq is None:
            return tensor
        return (tensor.transpose(0, 1) if tensor.dim() == 3 else tensor)[None]


def _documents_of_blocks(positions: Tensor, block: int, cu_seq: Tensor) -> Tensor:
    """Those of the first and of the last token of each block."""
    firsts = torch.arange(0, len(positions), block, device=positions.device)
    ends = torch.stack([firsts, (firsts + block - 1).clamp(max=len(positions) - 1)])
    return torch.bucketize(positions[ends], cu_seq.contiguous(), right=True)


def _blocks_at(states: Tensor, dim: int, positions: Tensor, block: int) -> Tensor:
    return states.index_select(dim, positions[::block] // block)


def _width(layout: SequenceLayout, steps: int | None, mask_block: int) -> int:
    """How many of its tokens a rank offers in a step."""
    if steps is None:
        fewest = min(layout.ranks, _FEWEST_STEPS)
        steps = max(block_count(layout.length, _KEYS_PER_STEP), fewest)
    unit = mask_block or math.gcd(layout.block_size, DEFAULT_BLOCK_SIZE)
    return block_count(max(*layout.lengths, 1), steps * unit) * unit
