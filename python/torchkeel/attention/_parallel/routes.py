"""Which keys each rank needs, and so which of them travel where in each step.

A rank surveys the mask for its own queries, and the ranks share what they found. The result is
`needs`, a bool for each rank and block of keys, from which every rank works out the same transfers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchkeel._ranks.agreement import device_for_numbers, is_capturing
from torchkeel._ranks.collectives import all_gather
from torchkeel.attention._block_lists import block_count

from .layout import SequenceLayout


class Step(NamedTuple):
    """One exchange of keys. The counts are by rank, and a rank's own keys never travel."""

    number: int  # From 1, since a rank starts with its own keys.
    sent: Tensor  # Which of this rank's tokens it sends, rank after rank.
    sent_counts: list[int]
    received_counts: list[int]
    positions: Tensor  # Of the keys that it receives, in ascending order.
    slots: Tensor  # Where each of those arrives.


def shared(own_needs: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's row of `needs`, on the host."""
    sent = own_needs.to(device_for_numbers(group), torch.uint8)
    rows = sent.new_empty(group.size() * len(sent))
    all_gather(rows, sent, group=group)
    return rows.view(group.size(), len(sent)).to("cpu", torch.bool)


def route(
    needs: Tensor, block: int, layout: SequenceLayout, width: int, rank: int, device: torch.device
) -> list[Step]:
    """In each step, every rank offers its next `width` tokens. Idle steps are left out."""
    # A CUDA graph must own the tensors that it reads, and a cache would one day free them.
    plan = _route.__wrapped__ if is_capturing() else _route
    return plan(needs.numpy().tobytes(), block, layout, width, rank, device)


@functools.lru_cache(maxsize=16)
def _route(
    data: bytes, block: int, layout: SequenceLayout, width: int, rank: int, device: torch.device
) -> list[Step]:
    if not data:
        return []
    needs = torch.frombuffer(bytearray(data), dtype=torch.bool).view(layout.ranks, -1)
    # The host counts and the device lists, so neither waits for the other.
    on_device = torch.ones_like(needs, device=device) if needs.all() else needs.to(device)
    both = (_offers(x, block, layout, width, rank) for x in (needs, on_device))
    steps = []
    for number, (counted, listed) in enumerate(zip(*both, strict=True)):
        if not counted.is_taken.any():
            continue
        given, asked = counted.given.sum(1).tolist(), counted.asked.sum(1).tolist()
        sent = listed.given.nonzero_static(size=sum(given))[:, 1] + number * width
        arriving = listed.asked.flatten().nonzero_static(size=sum(asked))[:, 0]
        positions, slots = listed.positions.flatten()[arriving].sort()
        steps.append(Step(number + 1, sent, given, asked, positions, slots))
    return steps


class _Offer(NamedTuple):
    """Each is `[ranks, width]`."""

    positions: Tensor  # Of the tokens that each rank offers, or -1 if it has run out.
    is_taken: Tensor  # Whether any other rank needs them.
    asked: Tensor  # Whether this rank does.
    given: Tensor  # Whether each rank needs the tokens that this one offers.


def _offers(
    needs: Tensor, block: int, layout: SequenceLayout, width: int, rank: int
) -> Iterator[_Offer]:
    by_rank, _ = layout._order(0, needs.device)
    table = by_rank.new_full((layout.ranks, block_count(max(layout.lengths), width) * width), -1)
    for row, positions in zip(table, by_rank.split_with_sizes(layout.lengths), strict=True):
        row[: len(positions)] = positions
    is_other = torch.arange(layout.ranks, device=needs.device)[:, None] != rank
    takers = needs.sum(0)
    for first in range(0, table.size(1), width):
        positions = table[:, first : first + width]
        is_token, blocks = positions >= 0, (positions // block).clamp(min=0).long()
        is_taken = is_token & (takers[blocks] > needs.gather(1, blocks))
        asked = is_other & is_token & needs[rank, blocks]
        given = is_other & is_token[rank] & needs[:, blocks[rank]]
        yield _Offer(positions, is_taken, asked, given)
