"""Checks every contender on one case, and later times them in turns."""

import functools
from dataclasses import dataclass

import torch

from torchkeel.bench import timing
from torchkeel.bench.footprint import requested_bytes
from torchkeel.bench.report import problem_of
from torchkeel.bench.rnn import advantages, contenders
from torchkeel.bench.rnn.contenders import Contender, tf32_allowed
from torchkeel.bench.rnn.workloads import CPU_THREADS, Case, Settings

# One short call would mostly time the wait for its first launch.
CALLS_PER_TURN = {"layers": 1, "step": 20, "gae": 10, "cpu": 1}
# A step is bound by the host, whose times scatter far more than a GPU's.
STEP_REPEATS_FACTOR = 5


@dataclass
class Entry:
    """One contender's showing. With a problem it is not timed."""

    milliseconds: float | None = None
    kept_bytes: int | None = None  # What a forward pass leaves allocated, its results included.
    share_of_tolerance: float | None = None  # The largest error against float64.
    relative_error: float | None = None  # The root mean square, in the worst of the results.
    problem: str | None = None


def check(case: Case, settings: Settings) -> dict[str, Entry]:
    """This compiles the kernels too, and may share the device with other cases."""
    problem, entries = _problem(case, settings), {}
    for name in settings.contenders(case):
        try:
            contender = problem.contender(name)
            with tf32_allowed(contender.tf32):
                results = contender.run()
            share, error = contender.check(results)
            entries[name] = Entry(share_of_tolerance=share, relative_error=error)
        except Exception as failure:
            entries[name] = Entry(problem=problem_of(failure))
            timing.require_working_device(name, settings.device_of(case))
    torch.cuda.empty_cache()  # Of the references.
    return entries


def race(case: Case, settings: Settings, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Adds times and memory to the entries that passed their check."""
    problem, device = _problem(case, settings), settings.device_of(case)
    field = {name: problem.contender(name) for name, entry in entries.items() if not entry.problem}
    calls = CALLS_PER_TURN[case.group]
    if settings.graphs and device == "cuda":
        heat = timing.Heat(device)
        for name, contender in field.items():
            with tf32_allowed(contender.tf32):
                heat.enter(name, [contender.run] * calls)
        times = {name: each / 1e3 for name, each in heat.microseconds(settings.repeats).items()}
    else:
        turns = {name: functools.partial(_turn, field[name], calls, device) for name in field}
        factor = STEP_REPEATS_FACTOR if case.group == "step" else 1
        phases = timing.take_turns(turns, factor * settings.repeats, device)
        times = {name: milliseconds / calls for name, (_, milliseconds, _) in phases.items()}
    for name, contender in field.items():
        entries[name].milliseconds = times[name]
        if case.group == "layers":
            entries[name].kept_bytes = _kept_bytes(contender)
    return entries


def _problem(case: Case, settings: Settings) -> advantages.Problem | contenders.Problem:
    torch.set_num_threads(CPU_THREADS)
    kind = advantages.Problem if case.group == "gae" else contenders.Problem
    return kind(case.shape, settings.device_of(case))


def _turn(contender: Contender, calls: int, device: str, mark: timing.Mark) -> None:
    with tf32_allowed(contender.tf32):
        timing.synchronize(device)  # Or its launches would hide behind the last turn's kernels.
        mark()
        for _ in range(calls):
            contender.run()
        mark()


def _kept_bytes(contender: Contender) -> int:
    with tf32_allowed(contender.tf32):
        before = requested_bytes()
        results = contender.forward()
        after = requested_bytes()
        del results
    return after - before
