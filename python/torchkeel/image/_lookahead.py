"""Taking items from an iterator early, without changing what comes out."""

import collections
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

_Item = TypeVar("_Item")


def ahead(items: Iterator[_Item], depth: int) -> Iterator[_Item]:
    """Stays `depth` items ahead of its reader. An error waits for the items that came before it."""
    waiting: collections.deque[_Item] = collections.deque()
    try:
        for item in items:
            waiting.append(item)
            del item  # It may hold a batch, which the reader should be able to free.
            if len(waiting) > depth:
                yield waiting.popleft()
    except Exception:
        while waiting:
            yield waiting.popleft()
        raise
    while waiting:
        yield waiting.popleft()


class PrivateRandomness:
    """Gives calls a state of torch's generator that is all their own.

    Code that runs ahead would otherwise take turns with the training loop at the one generator, in
    an order that depends on how far ahead it is.
    """

    def __init__(self, seed: int) -> None:
        self._state = torch.Generator("cpu").manual_seed(seed).get_state()

    def call(self, function: Callable[..., _Item], *arguments: object) -> _Item:
        outer = torch.get_rng_state()
        torch.set_rng_state(self._state)
        try:
            return function(*arguments)
        finally:
            self._state = torch.get_rng_state()
            torch.set_rng_state(outer)
