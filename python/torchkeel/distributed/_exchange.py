"""Moves keys and values to every rank, and their gradients back, a step at a time.

In each step every rank sends its next `width` tokens, padded if it has run out, so all ranks make
the same collectives of the same sizes whatever the layout. Each is asynchronous, and runs under the
attention of the step before or after it. Its buffers are held until it has been waited for.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._collectives import all_gather, reduce_scatter
from ._layout import SequenceLayout


class Step(NamedTuple):
    """The keys that one gather brings, in the order of the whole sequence."""

    number: int
    own: slice  # The tokens that this rank sends.
    positions: Tensor  # In the whole sequence.
    slots: Tensor  # In the gather's result.


class _Transfer(NamedTuple):
    work: Any
    sent: Tensor
    received: Tensor

    def result(self) -> Tensor:
        """Under NCCL it is the current stream that waits, and not the host."""
        self.work.wait()
        return self.received


class Exchange:
    """One pass over the keys and values, which travel as `[tokens, batch, heads, both dims]`."""

    def __init__(
        self,
        key: Tensor,
        value: Tensor,
        layout: SequenceLayout,
        width: int,
        group: dist.ProcessGroup,
    ) -> None:
        self._tensors = key, value
        self._dims = [key.size(3), value.size(3)]
        self._token_shape = key.size(0), key.size(1), sum(self._dims)
        self._width, self._group = width, group
        self._steps = _steps(layout, width, key.device)
        self._gradients: list[Tensor] = []
        self._returning: tuple[Step, _Transfer] | None = None

    def __iter__(self) -> Iterator[tuple[Step, Tensor, Tensor]]:
        """Each step with its keys and values, while those of the next are on their way."""
        arriving = self._gather(self._steps[0])
        for step in self._steps:
            # One copy drops the padding and restores the sequence's order.
            tokens = arriving.result().index_select(0, step.slots)
            if step is not self._steps[-1]:
                arriving = self._gather(self._steps[step.number + 1])
            key, value = self._unpack(tokens)
            yield step, key, value

    def return_gradients(self, step: Step, *gradients: Tensor) -> None:
        """Starts summing the ranks' gradients of a step's keys and values, in float32."""
        self._receive_gradients()
        shape = self._group.size() * self._width, *self._token_shape
        sent = gradients[0].new_zeros(shape, dtype=torch.float32)
        for part, gradient in zip(self._unpack(sent), gradients, strict=True):
            part.index_copy_(2, step.slots, gradient.float())
        received = sent.new_empty(self._width, *self._token_shape)
        work = reduce_scatter(received, sent, group=self._group, async_op=True)
        self._returning = step, _Transfer(work, sent, received)

    def gradients(self) -> list[Tensor]:
        """Of this rank's keys and values, once those of every step have been returned."""
        self._receive_gradients()
        return self._gradients

    def _receive_gradients(self) -> None:
        if self._returning is None:
            self._gradients = [torch.empty_like(tensor) for tensor in self._tensors]
            return
        (step, transfer), self._returning = self._returning, None
        for gradient, total in zip(self._gradients, self._unpack(transfer.result()), strict=True):
            own = gradient[:, :, step.own]
            own.copy_(total[:, :, : own.size(2)])

    def _gather(self, step: Step) -> _Transfer:
        sent = self._tensors[0].new_empty(self._width, *self._token_shape)
        for part, tensor in zip(self._unpack(sent), self._tensors, strict=True):
            own = tensor[:, :, step.own]
            part[:, :, : own.size(2)] = own
        received = sent.new_empty(self._group.size() * self._width, *self._token_shape)
        work = all_gather(received, sent, group=self._group, async_op=True)
        return _Transfer(work, sent, received)

    def _unpack(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return tokens.permute(1, 2, 0, 3).split_with_sizes(self._dims, 3)


def _steps(layout: SequenceLayout, width: int, device: torch.device) -> list[Step]:
    positions, slots = layout._order(width, device)
    steps, start = [], 0
    for number, first in enumerate(range(0, max(*layout.lengths, 1), width)):
        end = start + sum(min(max(length - first, 0), width) for length in layout.lengths)
        own = slice(first, first + width)
        steps.append(Step(number, own, positions[start:end], slots[start:end]))
        start = end
    return steps
