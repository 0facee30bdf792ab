"""Remembers traces by the fingerprints of their modifications, so that a call need not repeat one.

A trace is kept only if it read no tensor's values and captured only the fingerprint's tensors. It
is then the trace of every modification with that fingerprint.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from torchkeel._internals import sets_only_a_device

from .families import LoadedNumbers
from .fingerprint import WRAPPERS, Fingerprint, OpaqueError
from .program import Program

_MOST_TRACES = 1024
_PAUSE = 64  # Calls for which modifications that could not be remembered get no fingerprint.


class Trace(NamedTuple):
    text: str
    tensors: list[int]  # The place of each capture among the fingerprint's tensors.
    detached: list[int]  # The captures that require grad, and must get none.
    numbers: LoadedNumbers | None


Recalled = tuple[str | None, list[Tensor], Fingerprint | None]

_traces: dict[tuple[Any, ...], Trace] = {}
# Ready-made modifications of numbers alone cannot change, so their ids are all the key they need.
# An entry has the settings, the text and the modifications, whose ids then cannot be used again.
_frozen: dict[tuple[int, ...], tuple[Any, str, Sequence[Any]]] = {}
_pauses: dict[tuple[int, ...], int] = {}  # By the same ids. A wrong match costs only time.


def recall(mods: Sequence[Any], device: torch.device) -> Recalled:
    """The program or None, its captures, and else the fingerprint to remember it by, if any."""
    score_mod, mask_mod, extra_mask_mod = mods = _unwrapped(*mods)
    identity = id(score_mod), id(mask_mod), id(extra_mask_mod)
    if pause := _pauses.get(identity):
        _pauses[identity] = pause - 1
        return None, [], None
    # A mode may give torch's functions another meaning.
    if has_torch_function(mods) and not sets_only_a_device():
        return None, [], None
    settings = device, torch.is_grad_enabled(), torch.get_default_dtype()
    if (frozen := _frozen.get(identity)) and frozen[0] == settings:
        return frozen[1], [], None

    if (fingerprint := _fingerprint_of(mods, settings)) is None:
        _store(_pauses, identity, _PAUSE)
        return None, [], None
    known = _traces.get(tuple(fingerprint.entries)) or _traces.get(_key_with_sizes(fingerprint))
    if known is None:
        return None, [], fingerprint
    text, places, detached, numbers = known
    if fingerprint.is_frozen and numbers is None:
        _store(_frozen, identity, (settings, text, mods))
    captures = [fingerprint.tensors[place] for place in places] if places else []
    for number in detached:
        captures[number] = captures[number].detach()
    return text, captures if numbers is None else captures + numbers(device), None


def _unwrapped(score_mod: Any, mask_mod: Any, extra_mask_mod: Any) -> tuple[Any, Any, Any]:
    return (
        score_mod,
        mask_mod.function if type(mask_mod) in WRAPPERS else mask_mod,
        extra_mask_mod.function if type(extra_mask_mod) in WRAPPERS else extra_mask_mod,
    )


def _fingerprint_of(mods: Sequence[Any], settings: tuple[Any, ...]) -> Fingerprint | None:
    fingerprint = Fingerprint([settings])
    try:
        for mod in mods:
            if mod is None:
                fingerprint.entries.append(None)
            else:
                fingerprint.add(mod)
    except OpaqueError:
        return None
    return fingerprint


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
        _store(_pauses, tuple(map(id, _unwrapped(*mods))), _PAUSE)
        return
    # The modification itself, or another thread, may have changed what it reads.
    after = _fingerprint_of(_unwrapped(*mods), before.entries[0])
    if after is None or _key_with_sizes(after) != _key_with_sizes(before):
        return
    if [*map(id, after.tensors)] != [*places]:
        return
    detached = [
        number for number, tensor in enumerate(captures) if tensor is not program.captures[number]
    ]
    trace = Trace(text, [places[id(tensor)] for tensor in program.captures], detached, numbers)
    by_sizes = before.reads_sizes or program.reads_sizes
    _store(_traces, _key_with_sizes(before) if by_sizes else tuple(before.entries), trace)


def _store(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MOST_TRACES:
        table.clear()
    table[key] = value


def _key_with_sizes(fingerprint: Fingerprint) -> tuple[Any, ...]:
    return *fingerprint.entries, *[tensor.shape for tensor in fingerprint.tensors]
