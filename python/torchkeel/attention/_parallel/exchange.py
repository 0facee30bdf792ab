"""Moves keys and values to the ranks that need them, and their gradients back, a step at a time.

Each transfer is asynchronous, and runs under the attention of the step before or after it. Its
buffers are held until it has been waited for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import all_to_all_single

from .routes import Step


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
        self, key: Tensor, value: Tensor, steps: list[Step], group: dist.ProcessGroup
    ) -> None:
        self._tensors = key, value
        self._dims = [key.size(3), value.size(3)]
        self._token_shape = key.size(0), key.size(1), sum(self._dims)
        self._steps, self._group = steps, group
        self._totals: list[Tensor] = []
        self._returning: tuple[Step, _Transfer] | None = None

    def __iter__(self) -> Iterator[tuple[Step | None, Tensor, Tensor]]:
        """This rank's keys and values, and then each step's, while the next are on their way."""
        transfers = map(self._send, self._steps)
        arriving = next(transfers, None)
        yield None, *self._tensors
        for step in self._steps:
            assert arriving is not None
            tokens = arriving.result().index_select(0, step.slots)  # In the sequence's order.
            arriving = next(transfers, None)
            key, value = self._unpack(tokens)
            yield step, key, value

    def return_gradients(self, step: Step | None, gradients: Sequence[Tensor]) -> None:
        """Starts sending those of a step's keys and values to their owners."""
        if step is None:
            self._totals = [gradient.float() for gradient in gradients]
            return
        self._add_returned()
        sent = gradients[0].new_empty(len(step.slots), *self._token_shape)
        for part, gradient in zip(self._unpack(sent), gradients, strict=True):
            part.index_copy_(2, step.slots, gradient)
        self._returning = step, self._start(sent, step.received_counts, step.sent_counts)

    def gradients(self) -> list[Tensor]:
        """The float32 sums for this rank's keys and values, once every step has returned its."""
        self._add_returned()
        return self._totals

    def _add_returned(self) -> None:
        if self._returning is not None:
            (step, transfer), self._returning = self._returning, None
            for total, shares in zip(self._totals, self._unpack(transfer.result()), strict=True):
                total.index_add_(2, step.sent, shares.float())

    def _send(self, step: Step) -> _Transfer:
        sent = self._tensors[0].new_empty(len(step.sent), *self._token_shape)
        for part, tensor in zip(self._unpack(sent), self._tensors, strict=True):
            part.copy_(tensor.index_select(2, step.sent))
        return self._start(sent, step.sent_counts, step.received_counts)

    def _start(self, sent: Tensor, sent_counts: list[int], received_counts: list[int]) -> _Transfer:
        received = sent.new_empty(sum(received_counts), *self._token_shape)
        counts = received_counts, sent_counts
        work = all_to_all_single(received, sent, *counts, group=self._group, async_op=True)
        return _Transfer(work, sent, received)

    def _unpack(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return tokens.permute(1, 2, 0, 3).split_with_sizes(self._dims, 3)
