"""What a worker does with one case: it compiles the contenders, checks them and times them."""

import contextlib
import re
from collections.abc import Iterator

from torchkeel.bench import timing
from torchkeel.bench.case import Case, Contender, Entries, Json, Run
from torchkeel.bench.worker import describe
from torchkeel.testing.footprint import peak_bytes
from torchkeel.testing.tolerance import Mismatch


def entry(**figures: object) -> Json:
    return {"milliseconds": None, "problem": None, "refused": None, **figures}


def remaining(case: Case, entries: Entries) -> list[Contender]:
    """The contenders that have neither failed nor refused."""
    out = {name for name, each in entries.items() if each["problem"] or each["refused"]}
    return [contender for contender in case.contenders if contender.name not in out]


def prepare(case: Case, device: str) -> Entries:
    """Compiles and loads, as many processes may at once. Gives the entries that it can so far."""
    inputs = case.inputs()
    entries: Entries = {}
    for contender in case.contenders:
        with _attempt(contender, entries, device):
            if contender.prepare:
                contender.prepare(inputs)
            elif case.checks_early:
                entries[contender.name] = _checked(contender.make(inputs))
            else:
                contender.make(inputs).once()
    return entries


def race(case: Case, device: str, repeats: int, entries: Entries) -> Entries:
    """Completes the entries. It needs the machine to itself."""
    inputs, heat, runs = case.inputs(), timing.Heat(device, case.clock), {}
    for contender in remaining(case, entries):
        name = contender.name
        with _attempt(contender, entries, device):
            run = runs[name] = contender.make(inputs)
            entries[name] = entries.get(name) or _checked(run)
            if case.times_wrong or not entries[name]["problem"]:
                heat.enter(name, run._replace(calls=[*run.calls] * case.laps))
    for name, times in heat.times(repeats * case.repeats_factor).items():
        entries[name] = entries[name] | times
        with runs[name].context():
            entries[name] |= runs[name].figures(entries[name])
        if case.with_peak:
            entries[name]["peak_bytes"] = peak_bytes(runs[name].once, device)
    return entries


def _checked(run: Run) -> Json:
    result = run.once()
    try:
        return entry(**run.check(result))
    except Mismatch as mismatch:
        return entry(problem=f"wrong: {mismatch}")


@contextlib.contextmanager
def _attempt(contender: Contender, entries: Entries, device: str) -> Iterator[None]:
    """An error becomes the contender's entry. A kernel's fault is sticky, and ends the process."""
    try:
        yield
    except Exception as error:
        text = describe(error)
        refuses = contender.refusal and re.search(contender.refusal, text)
        entries[contender.name] = entry(refused=text) if refuses else entry(problem=text)
    try:
        timing.synchronize(device)
    except RuntimeError as error:
        raise RuntimeError(f"{contender.name} faulted: {error}") from None
