"""A layer's state as a pair, so that one path serves every cell."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The hidden and the cell state. A part that is None is zero, and only an LSTM has the second.
State = tuple[Any, Any]
ZERO: State = (None, None)


def apply(function: Callable[[Tensor], Tensor], state: State) -> State:
    hidden, cell = state
    return None if hidden is None else function(hidden), None if cell is None else function(cell)


def separate(split: Callable[[Tensor], Sequence[Tensor]], state: State, count: int) -> list[State]:
    """The states of `count` layers, from one that holds them all."""
    hidden, cell = ([None] * count if part is None else split(part) for part in state)
    return list(zip(hidden, cell, strict=True))


def concatenate(states: Sequence[State], dim: int) -> State:
    hidden, cell = zip(*states, strict=True)
    return torch.cat(hidden, dim), None if cell[0] is None else torch.cat(cell, dim)
