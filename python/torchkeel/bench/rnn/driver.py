"""Runs the recurrent benchmark and gathers its report.

Compiling and checking take longer than timing. So worker processes check their cases all at once,
and then each in turn has the machine to itself. A case that faults or hangs loses only itself.
"""

import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Callable

from torchkeel.bench.report import Json, environment
from torchkeel.bench.rnn import race
from torchkeel.bench.rnn.race import Entry
from torchkeel.bench.rnn.workloads import CPU_THREADS, Case, Comparison, Settings
from torchkeel.bench.worker import Worker, WorkerError

MAX_WORKERS = 8  # Each holds a float64 reference of up to 8 GB on the GPU.

Entries = dict[str, Entry]


def run(settings: Settings, *, timeout: float, log: Callable[[str], None]) -> Json:
    start = time.perf_counter()
    groups = dict.fromkeys(comparison.group for comparison in settings.comparisons())
    cases = [case for group in groups for case in settings.cases(group)]
    count = min(len(cases), MAX_WORKERS, max(1, len(os.sched_getaffinity(0)) // CPU_THREADS))
    entries: dict[Case, Entries] = {}

    def result(worker: Worker, case: Case) -> Entries:
        try:
            return dict(worker.result())
        except WorkerError as error:
            return {name: Entry(problem=str(error)) for name in settings.contenders(case)}

    with contextlib.ExitStack() as stack:
        pool = [stack.enter_context(contextlib.closing(Worker(timeout, {}))) for _ in range(count)]
        for first in range(0, len(cases), count):
            batch = list(zip(pool, cases[first : first + count], strict=False))
            for worker, case in batch:
                worker.submit(race.check, case, settings)
            entries |= {case: result(worker, case) for worker, case in batch}
        log(f"checked {len(cases)} cases")
        for index, case in enumerate(cases):
            if not all(entry.problem for entry in entries[case].values()):
                pool[index % count].submit(race.race, case, settings, entries[case])
                entries[case] = result(pool[index % count], case)
            log(f"{case}: {_brief(entries[case])}")
        for worker in pool:
            worker.kill()
    return {**make_report(settings, entries), "seconds": time.perf_counter() - start}


def make_report(settings: Settings, entries: dict[Case, Entries]) -> Json:
    return {
        **environment(settings.device),
        **({"hardware": f"{CPU_THREADS} threads"} if settings.device == "cpu" else {}),
        "settings": {**vars(settings), "shapes": [str(shape) for shape in settings.shapes]},
        "cases": [
            {
                "name": str(case),
                "group": case.group,
                "contenders": {name: dataclasses.asdict(entry) for name, entry in field.items()},
            }
            for case, field in entries.items()
        ],
        "comparisons": [
            _compare(comparison, entries) for comparison in settings.comparisons() if settings.peers
        ],
    }


def _compare(comparison: Comparison, entries: dict[Case, Entries]) -> Json:
    """With a ratio missing there is no mean and no minimum, which might flatter us."""

    def ratio(field: Entries) -> float | None:
        names = comparison.ours, *comparison.peers
        ours, *peers = (getattr(field[name], comparison.measure) for name in names)
        return min(peers) / ours if ours and None not in peers else None

    ratios = {str(case): ratio(entries[case]) for case in entries if case.group == comparison.group}
    known = [each for each in ratios.values() if each is not None]
    summary: Json = dict.fromkeys(["geometric_mean", "minimum", "met"])
    if len(known) == len(ratios):
        mean, least = statistics.geometric_mean(known), min(known)
        summary |= {"geometric_mean": mean, "minimum": least}
        if comparison.target is not None:
            summary["met"] = mean >= comparison.target and least >= (comparison.least or 0)
    return {**comparison._asdict(), "ratios": ratios, **summary}


def problems(report: Json) -> list[str]:
    """Everything that failed or gave a wrong result."""
    sufferers: dict[tuple[str, str], list[str]] = {}
    for case in report["cases"]:
        for name, entry in case["contenders"].items():
            if entry["problem"]:
                sufferers.setdefault((case["name"], entry["problem"]), []).append(name)
    return [f"{case}, {', '.join(names)}: {text}" for (case, text), names in sufferers.items()]


def _brief(entries: Entries) -> str:
    return ", ".join(
        f"{name} " + ("failed" if entry.problem else f"{entry.milliseconds:.3g}")
        for name, entry in entries.items()
    )
