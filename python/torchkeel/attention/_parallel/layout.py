"""Which rank holds each token of a sequence."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchkeel._arguments import checked_size, positive_size, require_tensor
from torchkeel._library import needs_grad
from torchkeel._ranks.agreement import agreement, digest, member_group
from torchkeel._ranks.collectives import all_gather, reduce_scatter
from torchkeel.attention._block_lists import block_count
from torchkeel.attention._block_mask import DEFAULT_BLOCK_SIZE, BlockMask
from torchkeel.attention._masks import DeviceLike, create_block_mask
from torchkeel.attention._tracer import MaskMod


class SequenceLayout:
    """Cuts `length` tokens into blocks, and gives block `i` to rank `owners[i]` of `ranks`.

    A rank holds its tokens in ascending order, and `lengths[rank]` of them. Only the last block
    may be short. A layout belongs to no process group or device, and does not change.
    """

    def __init__(
        self, owners: Sequence[int], length: int, ranks: int, block_size: int = DEFAULT_BLOCK_SIZE
    ) -> None:
        self.length, self.ranks, self.block_size = _checked_sizes(length, ranks, block_size)
        self.owners = tuple([checked_size("SequenceLayout", "an owner", rank) for rank in owners])
        if len(self.owners) != (blocks := block_count(length, block_size)):
            raise ValueError(
                f"SequenceLayout: {length} tokens in blocks of {block_size} need {blocks} owners, "
                f"got {len(self.owners)}"
            )
        if (last := max(self.owners, default=0)) >= ranks:
            raise ValueError(f"SequenceLayout: an owner must be below {ranks}, got {last}")
        lengths = [0] * ranks
        for block, owner in enumerate(self.owners):
            lengths[owner] += min(self.block_size, self.length - block * self.block_size)
        self.lengths = tuple(lengths)
        self._digest = digest(self.owners)
        # An operator's argument. A compiled graph takes any such tensor, and so any owners.
        sizes = self.length, self.ranks, self.block_size
        self._numbers = torch.tensor([*sizes, *self.owners], device="cpu")
        self._orders: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    @classmethod
    def contiguous(cls, length: int, ranks: int) -> SequenceLayout:
        """One run of tokens for each rank, as `torch.chunk` and DTensor's `Shard` cut them."""
        length, ranks, _ = _checked_sizes(length, ranks, 1)
        block_size = max(block_count(length, ranks), 1)
        return cls(range(block_count(length, block_size)), length, ranks, block_size)

    @classmethod
    def balanced(
        cls,
        mask: MaskMod | BlockMask | None,
        length: int,
        ranks: int,
        block_size: int = DEFAULT_BLOCK_SIZE,
        *,
        batch: int | None = None,
        heads: int | None = None,
        device: DeviceLike = None,
    ) -> SequenceLayout:
        """Gives the ranks equally many blocks of queries, and nearly equal work under `mask`.

        A function is surveyed by `create_block_mask`, with `batch`, `heads` and `device`.
        """
        length, ranks, block_size = _checked_sizes(length, ranks, block_size)
        if callable(mask):
            mask = create_block_mask(mask, batch, heads, length, length, device, block_size)
        blocks = block_count(length, block_size)
        costs = [1] * blocks if mask is None else _block_costs(mask, length, block_size)
        return cls(_deal(costs, ranks), length, ranks, block_size)

    def work(self, block_mask: BlockMask) -> list[int]:
        """How many of the mask's blocks each rank has to compute."""
        totals = [0] * self.ranks
        costs = _block_costs(block_mask, self.length, self.block_size)
        for owner, cost in zip(self.owners, costs, strict=True):
            totals[owner] += cost
        return totals

    def positions(self, rank: int, device: DeviceLike = "cpu") -> Tensor:
        """The int64 positions in the whole sequence of the tokens that `rank` holds."""
        if checked_size("SequenceLayout", "rank", rank) >= self.ranks:
            raise IndexError(f"SequenceLayout: rank must be below {self.ranks}, got {rank}")
        return self._positions(rank, torch.empty(0, device=device).device).long()

    def shard(self, tensor: Tensor, dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
        """This rank's tokens of a tensor that has the whole sequence along `dim`."""
        operator = "SequenceLayout.shard"
        group = member_group(operator, group)
        self._require_ranks(operator, group)
        _require_length(operator, tensor, dim, self.length)
        return tensor.index_select(dim, self._positions(group.rank(), tensor.device))

    def unshard(self, tensor: Tensor, dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
        """The whole sequence, on every rank. The gradient is the sum of the ranks' gradients."""
        operator = "SequenceLayout.unshard"
        group = member_group(operator, group)
        with agreement(operator, [group]) as facts:
            self._require_ranks(operator, group)
            _require_length(operator, tensor, dim, self.lengths[group.rank()])
            tokens = tensor.movedim(dim, 0)
            facts["the layout"], facts["dim"] = self, dim % tensor.dim()
            facts["the shape of a token"] = list(tokens.shape[1:])
            facts["the dtype"], facts["the kind of device"] = tensor.dtype, tensor.device.type
            facts["requires_grad"] = needs_grad(tensor)
        whole: Tensor = _Unshard.apply(tokens, self, group)
        return whole.movedim(0, dim)

    def __repr__(self) -> str:
        return (
            f"SequenceLayout(owners=<{self._digest:014x}>, length={self.length}, "
            f"ranks={self.ranks}, block_size={self.block_size})"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SequenceLayout) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        return SequenceLayout, (self.owners, self.length, self.ranks, self.block_size)

    def _require_ranks(self, operator: str, group: dist.ProcessGroup) -> None:
        if group.size() != self.ranks:
            raise ValueError(
                f"{operator}: the layout must be for the group's {group.size()} ranks, "
                f"got one for {self.ranks}"
            )

    def _positions(self, rank: int, device: torch.device) -> Tensor:
        by_rank, _ = self._order(0, device)
        return by_rank.narrow(0, sum(self.lengths[:rank]), self.lengths[rank])

    def _order(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Every token's int32 position and int64 slot, for gathers of `width` tokens a rank.

        They are in the order of the gathers, and ascend within one. A slot is a token's place in
        its gather's result. A width of 0 stands for no gathers, and orders the tokens by rank.
        """
        if (width, device) not in self._orders:
            with torch.inference_mode(False):  # A later call may save them for its backward pass.
                self._orders[width, device] = self._sort_tokens(width, device)
        return self._orders[width, device]

    def _sort_tokens(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        held, firsts = [0] * self.ranks, []
        for owner in self.owners:
            firsts.append(held[owner])
            held[owner] += self.block_size
        tokens = torch.arange(self.length, device=device)
        blocks = torch.tensor([self.owners, firsts], dtype=torch.int64, device=device)
        owner, first = blocks[:, tokens // self.block_size]
        local = first + tokens % self.block_size
        if width == 0:
            return owner.argsort(stable=True).int(), tokens[:0]
        positions = (local // width).argsort(stable=True)
        return positions.int(), (owner * width + local % width)[positions]


def layout_of(numbers: Tensor | None, own_tokens: int, ranks: int) -> SequenceLayout:
    """The layout that has these `_numbers`, or else the default one."""
    if numbers is None:
        return _contiguous_layout(own_tokens * ranks, ranks)
    return _decoded_layout(tuple(numbers.tolist()))


_contiguous_layout = functools.lru_cache(maxsize=16)(SequenceLayout.contiguous)


@functools.lru_cache(maxsize=16)
def _decoded_layout(numbers: tuple[int, ...]) -> SequenceLayout:
    return SequenceLayout(numbers[3:], *numbers[:3])


class _Unshard(torch.autograd.Function):
    """Along the first dimension."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, layout: SequenceLayout, group: dist.ProcessGroup
    ) -> Tensor:
        width = max(*layout.lengths, 1)
        _, slots = layout._order(width, tokens.device)
        ctx.width, ctx.count, ctx.slots, ctx.group = width, len(tokens), slots, group
        sent = tokens.new_zeros(width, *tokens.shape[1:])
        sent[: len(tokens)] = tokens
        gathered = tokens.new_empty(layout.ranks * width, *tokens.shape[1:])
        # As bytes, since no back end carries every dtype.
        as_bytes = [part.view(-1).view(torch.uint8) for part in (gathered, sent)]
        all_gather(*as_bytes, group=group)
        return gathered.index_select(0, slots)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        sent = gradient.new_zeros(ctx.group.size() * ctx.width, *gradient.shape[1:])
        total = gradient.new_empty(ctx.width, *gradient.shape[1:])
        reduce_scatter(total, sent.index_copy_(0, ctx.slots, gradient), group=ctx.group)
        return total[: ctx.count], None, None


def _deal(costs: list[int], ranks: int) -> list[int]:
    """Gives each rank one block of every run of `ranks`, the dearest to the least loaded.

    Totals then differ by no more than two blocks of one run do. Since every stretch of the
    sequence is shared out, the ranks also have like work in each step of a call.
    """
    padded = costs + [0] * (-len(costs) % ranks)
    runs = [range(first, first + ranks) for first in range(0, len(padded), ranks)]
    # The evenest runs come last, to make up for the others.
    runs.sort(key=lambda run: min(padded[i] for i in run) - max(padded[i] for i in run))
    owners, loads = [0] * len(padded), [0] * ranks
    for run in runs:
        idlest_first = sorted(range(ranks), key=loads.__getitem__)
        for block, rank in zip(sorted(run, key=lambda i: -padded[i]), idlest_first, strict=True):
            owners[block] = rank
            loads[rank] += padded[block]
    # Blocks of equal cost can change hands freely. In runs, they need fewer of other ranks' keys.
    stretches = itertools.groupby(range(len(costs)), costs.__getitem__)
    return [owner for _, blocks in stretches for owner in sorted(owners[i] for i in blocks)]


def _block_costs(mask: Any, length: int, block_size: int) -> list[int]:
    """For each block of `block_size` queries, how many of the mask's blocks are not empty."""
    if not isinstance(mask, BlockMask):
        if not hasattr(mask, "kv_indices"):
            raise TypeError(f"SequenceLayout: the mask must be a BlockMask, got {mask!r}")
        mask = BlockMask.from_torch(mask)
    rows, rest = divmod(block_size, mask.BLOCK_SIZE[0])
    if mask.seq_lengths[0] != length or rest:
        raise ValueError(
            f"SequenceLayout: the mask must be for {length} queries, in blocks that divide "
            f"{block_size}, got {mask.seq_lengths[0]} in blocks of {mask.BLOCK_SIZE[0]}"
        )
    kept = torch.count_nonzero(mask._four_dimensions(), dim=(0, 1, 3)).tolist()
    return [sum(kept[first : first + rows]) for first in range(0, len(kept), rows)]


def _checked_sizes(length: int, ranks: int, block_size: int) -> tuple[int, int, int]:
    length = checked_size("SequenceLayout", "length", length)
    if length >= 2**31:
        raise ValueError(f"SequenceLayout: length must be below 2**31, got {length}")
    ranks = positive_size("SequenceLayout", "ranks", ranks)
    block_size = positive_size("SequenceLayout", "block_size", block_size)
    return length, ranks, block_size


def _require_length(operator: str, tensor: Tensor, dim: int, length: int) -> None:
    require_tensor(operator, "tensor", tensor)
    if not isinstance(dim, numbers.Integral):
        raise TypeError(f"{operator}: dim must be an int, got {dim!r}")
    shape = list(tensor.shape)
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"{operator}: dim must be a dimension of shape {shape}, got {dim}")
    if shape[dim] != length:
        raise ValueError(
            f"{operator}: tensor must have {length} tokens in dimension {dim}, got shape {shape}"
        )
