"""Checks every contender on one case, then times them in turns."""

import contextlib
from dataclasses import dataclass

import torch

from torchkeel.bench import timing
from torchkeel.bench.report import problem_of
from torchkeel.bench.sparse.contenders import (
    OURS,
    PEERS,
    RIVALS,
    Contender,
    Problem,
    prepare_cusparselt,
)
from torchkeel.bench.sparse.workloads import Case, Settings
from torchkeel.bench.tolerance import Mismatch, require_finite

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


def prepare(case: Case, settings: Settings) -> None:
    """Compiles and loads what `race` needs, and times nothing. Many processes may do so at once."""
    with torch.no_grad():
        problem = Problem(case, settings)
        for name in names(settings):
            with contextlib.suppress(Exception):  # `race` meets it again, and reports it.
                if name == "cusparselt":
                    prepare_cusparselt(problem)
                else:
                    (OURS | PEERS)[name](problem).calls[0]()
    del problem
    timing.synchronize(settings.device)
    torch.cuda.empty_cache()


def race(case: Case, settings: Settings) -> dict[str, Entry]:
    entries = _check_and_time(case, settings)
    torch.cuda.empty_cache()  # Of the case's graphs, so that the next worker has the memory.
    return entries


def _check_and_time(case: Case, settings: Settings) -> dict[str, Entry]:
    with torch.no_grad():
        problem = Problem(case, settings)
        heat = timing.Heat(settings.device)
        entries, contenders = {}, {}  # A graph does not keep its contender's tensors alive.
        for name in names(settings):
            try:
                contenders[name] = (OURS | PEERS)[name](problem)
                entries[name] = _check(contenders[name])
                heat.enter(name, problem.turn(contenders[name].calls, CALLS_PER_TURN))
            except Exception as error:
                entries[name] = Entry(problem=problem_of(error))
                timing.require_working_device(name, settings.device)
        for name, microseconds in heat.microseconds(settings.repeats).items():
            entries[name].microseconds = microseconds
    return entries


def _check(contender: Contender) -> Entry:
    output = contender.calls[-1]()
    try:
        share = contender.check(output)
        require_finite("the output", output)
    except Mismatch as mismatch:
        return Entry(note=contender.note, problem=problem_of(mismatch))
    return Entry(note=contender.note, share_of_tolerance=share)
