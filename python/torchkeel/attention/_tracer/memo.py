"""Remembers traces by the fingerprints of their modifications, so that a call need not repeat one.

A trace is kept only if it read no tensor's values and captured only the fingerprint's tensors. It
is then the trace of every modification with that fingerprint.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .families import LoadedNumbers
from .fingerprint import Fingerprint, OpaqueError
from .program import Program

_MOST_TRACES = 1024


class Trace(NamedTuple):
    text: str
    tensors: list[int]  # The place of each capture among the fingerprint's tensors.
    detached: list[int]  # The captures that require grad, and must get none.
    numbers: LoadedNumbers | None


_traces: dict[tuple[Any, ...], Trace] = {}


def fingerprint_of(mods: Sequence[Any], device: torch.device) -> Fingerprint | None:
    if has_torch_function(mods):  # A mode may give torch's functions another meaning.
        return None
    fingerprint = Fingerprint([device, torch.is_grad_enabled(), torch.get_default_dtype()])
    try:
        for mod in mods:
            if mod is None:
                fingerprint.entries.append(None)
            else:
                fingerprint.add(mod)
    except OpaqueError:
        return None
    return fingerprint


def recall(fingerprint: Fingerprint, device: torch.device) -> tuple[str, list[Tensor]] | None:
    """The program and the captures, if they are known."""
    known = _traces.get(tuple(fingerprint.entries)) or _traces.get(_key_with_sizes(fingerprint))
    if known is None:
        return None
    text, places, detached, numbers = known
    captures = [fingerprint.tensors[place] for place in places] if places else []
    for number in detached:
        captures[number] = captures[number].detach()
    return text, captures if numbers is None else captures + numbers(device)


def remember(
    mods: Sequence[Any],
    before: Fingerprint,
    program: Program,
    text: str,
    captures: list[Tensor],
    numbers: LoadedNumbers | None,
) -> None:
    """`before` was taken before the trace, and `captures` are those that `finish` prepared."""
    places = {id(tensor): place for place, tensor in enumerate(before.tensors)}
    if program.effects.has_computed or not all(
        id(tensor) in places and tensor.device == program.device for tensor in program.captures
    ):
        return
    # The modification itself, or another thread, may have changed what it reads.
    after = fingerprint_of(mods, program.device)
    if after is None or _key_with_sizes(after) != _key_with_sizes(before):
        return
    if [*map(id, after.tensors)] != [*places]:
        return
    if len(_traces) >= _MOST_TRACES:
        _traces.clear()
    by_sizes = before.reads_sizes or program.reads_sizes
    _traces[_key_with_sizes(before) if by_sizes else tuple(before.entries)] = Trace(
        text,
        [places[id(tensor)] for tensor in program.captures],
        [
            number
            for number, tensor in enumerate(captures)
            if tensor is not program.captures[number]
        ],
        numbers,
    )


def _key_with_sizes(fingerprint: Fingerprint) -> tuple[Any, ...]:
    return *fingerprint.entries, *[tensor.shape for tensor in fingerprint.tensors]
