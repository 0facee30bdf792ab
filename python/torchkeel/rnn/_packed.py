"""Runs packed sequences as a padded batch, with a boundary at the end of each."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._states import RunLayers, State, apply


class _Padding:
    """Where the rows of packed data lie in `[steps, batch]`. The longest sequence comes first."""

    def __init__(self, batch_sizes: Tensor, device: torch.device) -> None:
        is_real = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
        self.shape = is_real.shape
        self.rows = is_real.flatten().nonzero().flatten().to(device)
        self.is_real = is_real.to(device)

    def pad(self, data: Tensor) -> Tensor:
        padded = data.new_zeros(self.shape + data.shape[1:])
        return padded.flatten(0, 1).index_copy(0, self.rows, data).view_as(padded)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def fill_with_initial(self, states: Tensor | None, initial: Tensor | None) -> Tensor | None:
        """Puts `[layers, batch, size]` in the padding of `[steps, batch, layers, size]`."""
        if initial is None:
            return states
        is_real = self.is_real[:, :, None, None]
        return torch.where(is_real, 0 if states is None else states, initial.transpose(0, 1))

    def last(self, states: Tensor, bidirectional: bool) -> Tensor:
        """The `[layers, batch, size]` that each sequence ends on. In reverse, that is step 0."""
        _, batch, layers, size = states.shape
        steps = (self.is_real.sum(0) - 1).repeat(layers, 1)
        if bidirectional:
            steps[1::2] = 0
        index = steps[None, :, :, None].expand(1, layers, batch, size)
        return states.transpose(1, 2).gather(0, index).squeeze(0)


def run_packed(
    run_layers: RunLayers,
    bidirectional: bool,
    input: PackedSequence,
    initial: State,
    resets: Tensor | None,
    reset_states: State,
    all_states: bool,
) -> tuple[PackedSequence, State]:
    data, batch_sizes, order, inverse_order = input
    padding = _Padding(batch_sizes, data.device)
    if order is not None:
        initial = apply(lambda part: part.index_select(1, order), initial)
    resets = None if resets is None else padding.pad(resets)
    reset_states = apply(padding.pad, reset_states)
    if bidirectional:
        # The reverse direction starts in the padding, and takes the initial state as it leaves it.
        resets = ~padding.is_real if resets is None else resets | ~padding.is_real
        hidden, cell = map(padding.fill_with_initial, reset_states, initial)
        reset_states = hidden, cell

    padded, states = run_layers(padding.pad(data), initial, resets, reset_states, True)

    output = PackedSequence(padding.pack(padded), batch_sizes, order, inverse_order)
    if all_states:
        return output, apply(padding.pack, states)
    last = apply(lambda part: padding.last(part, bidirectional), states)
    if inverse_order is not None:
        last = apply(lambda part: part.index_select(1, inverse_order), last)
    return output, last
