"""Checks every contender on one case, then times them in turns."""

import contextlib
from dataclasses import dataclass

import torch

from torchkeel.bench import timing
from torchkeel.bench.sparse.contenders import (
    OURS,
    PEERS,
    RIVALS,
    Contender,
    Problem,
    prepare_cusparselt,
)
from torchkeel.bench.sparse.workloads import Settings, Shape
from torchkeel.bench.tolerance import Mismatch
from torchkeel.bench.worker import describe

CALLS_PER_TURN = 32


@dataclass
class Entry:
    """One contender's showing. With a problem and a time, it ran but its output was wrong."""

    microseconds: float | None = None
    share_of_tolerance: float | None = None  # The largest error against float64.
    note: str | None = None
    problem: str | None = None


def names(settings: Settings) -> list[str]:
    rivals = RIVALS[settings.device]
    return [*dict.fromkeys(rivals.values()), *(rivals if settings.peers else ())]


def prepare(shape: Shape, tokens: int, settings: Settings) -> None:
    """Compiles and loads what `race` needs, and times nothing. Many processes may do so at once."""
    with torch.no_grad():
        problem = Problem(shape, tokens, settings)
        for name in names(settings):
            with contextlib.suppress(Exception):  # `race` meets it again, and reports it.
                if name == "cusparselt":
                    prepare_cusparselt(problem)
                else:
                    (OURS | PEERS)[name](problem).calls[0]()
    del problem
    timing.synchronize(settings.device)
    torch.cuda.empty_cache()


def race(shape: Shape, tokens: int, settings: Settings) -> dict[str, Entry]:
    entries = _check_and_time(shape, tokens, settings)
    torch.cuda.empty_cache()  # Of the case's graphs, so that the next worker has the memory.
    return entries


def _check_and_time(shape: Shape, tokens: int, settings: Settings) -> dict[str, Entry]:
    with torch.no_grad():
        problem = Problem(shape, tokens, settings)
        heat = timing.Heat(settings.device)
        entries, contenders = {}, {}  # A graph does not keep its contender's tensors alive.
        for name in names(settings):
            try:
                contenders[name] = (OURS | PEERS)[name](problem)
                entries[name] = _check(contenders[name])
                heat.enter(name, problem.turn(contenders[name].calls, CALLS_PER_TURN))
            except Exception as error:
                entries[name] = Entry(problem=describe(error))
                timing.require_working_device(name, settings.device)
        for name, microseconds in heat.microseconds(settings.repeats).items():
            entries[name].microseconds = microseconds
    return entries


def _check(contender: Contender) -> Entry:
    output = contender.calls[-1]()
    try:
        share = contender.check(output)
    except Mismatch as mismatch:
        return Entry(note=contender.note, problem=f"wrong: {mismatch}")
    if not output.isfinite().all():
        return Entry(note=contender.note, problem="wrong: the output is not finite")
    return Entry(note=contender.note, share_of_tolerance=share)
