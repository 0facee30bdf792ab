"""Runs the attention benchmark and gathers its report."""

import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Sequence

import torch

from torchkeel.attention import explain
from torchkeel.bench import report
from torchkeel.bench.attention import decoding, duels, probes, race
from torchkeel.bench.attention.race import Entry
from torchkeel.bench.attention.suites import PROBES, SUITES, Case, Settings
from torchkeel.bench.contest import Contest
from torchkeel.bench.report import Json
from torchkeel.bench.worker import Crew, Worker
from torchkeel.env._host import cores

MAX_WORKERS = 16  # Each takes some gigabytes of host memory.
PHASES = {
    "forward": ("forward_ms",),
    "backward": ("backward_ms",),
    "total": ("forward_ms", "backward_ms"),
}
_PROBE_FUNCTIONS = {
    "cold-start": probes.cold_start,
    "disk-start": probes.cold_start,  # In a second process, with the cache that the first filled.
    "compiles": probes.compiles,
    "memory": probes.memory,
    "decoding": decoding.bandwidth,
    "block-mask": duels.block_mask,
    "host-time": duels.host_time,
}
# These compile a peer, and do so beside the cases.
_PROBE_PREPARATIONS = {"block-mask": duels.block_mask_sides, "host-time": duels.host_time_sides}
_ONE_COMPILE_THREAD = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run(
    settings: Settings,
    cases: Sequence[Case],
    probe_names: Sequence[str],
    crew: Crew,
    workers: int | None = None,
) -> Json:
    results = describe(settings)
    trials = [trial for case in cases for trial in case.trials(settings)]
    with tempfile.TemporaryDirectory(prefix="torchkeel-") as folder:
        probers = _start_probers(probe_names, settings, crew, folder)
        contest = _prepare(trials, settings, crew, workers or _default_workers(settings))
        results["probes"] = _run_probes(probers, settings, crew.log)

    rows: dict[str, list[Json]] = {}
    for case in cases:
        outcomes = {trial: contest.race(race.race, trial) for trial in case.trials(settings)}
        rows.setdefault(case.suite_name, []).append(row_of_best_peer(outcomes))
    results["suites"] = {name: summarize(name, suite_rows) for name, suite_rows in rows.items()}
    return results


def make_row(workload: str, entries: dict[str, Entry]) -> Json:
    """A speed-up is the peer's time over ours. Wrong results of ours earn none."""
    sides = report.as_json(entries)
    ours, peer = sides["ours"], sides.get("peer")
    speedup = None
    if ours["problem"] is None and peer is not None and peer["forward_ms"] is not None:
        speedup = {
            phase: sum(peer[part] for part in parts) / sum(ours[part] for part in parts)
            for phase, parts in PHASES.items()
        }
    return {"workload": workload, "ours": ours, "peer": peer, "speedup": speedup}


def row_of_best_peer(outcomes: dict[Case, dict[str, Entry]]) -> Json:
    """The row of the trial whose peer was right and fastest. A failure of ours comes before it."""
    rows = {trial: make_row(trial.label, entries) for trial, entries in outcomes.items()}
    if len(rows) == 1:
        return next(iter(rows.values()))

    def rank(trial: Case) -> float:
        ours, peer = rows[trial]["ours"], rows[trial]["peer"]
        if ours["problem"]:
            return -math.inf
        return sum(peer[p] for p in PHASES["total"]) if peer and not peer["problem"] else math.inf

    best = min(rows, key=rank)
    return {
        **rows[best],
        "peer_kernel_options": dict(best.kernel_options),
        "peer_trials": [
            {"kernel_options": dict(trial.kernel_options), **row["peer"]}
            for trial, row in rows.items()
            if row["peer"]
        ],
    }


def summarize(suite_name: str, rows: list[Json]) -> Json:
    """A failure of ours leaves a suite no mean and no minimum, which might flatter it.

    A row that we refuse, or that the peer cannot run, is left out of both, and the count shows it.
    """
    counted = [row["speedup"] for row in rows if row["speedup"] or row["ours"]["problem"]]
    return {
        "peer": SUITES[suite_name].peer,
        "rows": rows,
        "rows_compared": sum(map(bool, counted)),
        **{
            statistic: None if None in by_phase.values() else by_phase
            for statistic, by_phase in report.summaries(counted, PHASES).items()
        },
    }


def problems(results: Json) -> list[str]:
    """Everything that failed or gave a wrong result."""
    return _lines(results, "problem") + report.probe_failures(results["probes"], "peer_problem")


def refusals(results: Json) -> list[str]:
    return _lines(results, "refused")


def _lines(results: Json, key: str) -> list[str]:
    cases = (
        (f"{name}/{row['workload']}", {side: row[side] for side in ("ours", "peer") if row[side]})
        for name, suite in results["suites"].items()
        for row in suite["rows"]
    )
    return report.failures(cases, key) + report.probe_failures(results["probes"], key)


def describe(settings: Settings) -> Json:
    """Also raises the library's own error if it does not take this dtype or head dimension."""
    sample = dataclasses.replace(settings, batch=1, heads=1, length=1).random_inputs()
    return {
        **report.environment(settings.device),
        "backend": explain(*sample[:3]).backend,
        "settings": report.settings_as_json(settings),
    }


def _default_workers(settings: Settings) -> int:
    if settings.device != "cuda":
        return 1
    # The context, a dozen tensors like the query, and PyTorch's dense mask of one head.
    bytes_each = 2**30 + 12 * settings.tensor_bytes + 16 * settings.length**2
    fitting = torch.cuda.mem_get_info()[0] // bytes_each
    return max(1, min(fitting, cores(), MAX_WORKERS) - len(_PROBE_PREPARATIONS))


def _prepare(
    trials: list[Case], settings: Settings, crew: Crew, workers: int
) -> Contest[Case, Entry]:
    # FlexAttention compiles slowest, and with captured tensors most of all, so it goes first.
    order = sorted(trials, key=lambda c: (c.suite.peer != "flex", c.suite_name != "captures"))
    # A process keeps its back end, so a case that forces one has a process of its own.
    forcing = {case: _hire_for(case, crew) for case in order if case.suite.backend}
    pool = [crew.hire(_ONE_COMPILE_THREAD) for _ in range(min(workers, len(order) - len(forcing)))]
    contest = Contest(crew, pool, settings, _failed, _times)
    contest.prepare(race.prepare, order, own_workers=forcing)
    return contest


def _hire_for(case: Case, crew: Crew) -> Worker:
    keeps_own = os.environ.get("TORCHKEEL_BACKEND") == "sm89"
    return crew.hire({} if keeps_own else {"TORCHKEEL_BACKEND": str(case.suite.backend)})


def _failed(case: Case, problem: str) -> dict[str, Entry]:
    return {"ours": Entry(problem=problem)}


def _start_probers(
    names: Sequence[str], settings: Settings, crew: Crew, cache_folder: str
) -> dict[str, Worker]:
    """Starts them all now, so that they have imported torch by the time they are needed."""
    fresh = probes.fresh_environment(cache_folder)
    shared = functools.cache(lambda: crew.hire(fresh))
    wanted = {*names, "cold-start"} if "disk-start" in names else set(names)
    probers = {}
    for name in (name for name in PROBES if name in wanted):
        if name in _PROBE_PREPARATIONS:
            probers[name] = crew.hire(_ONE_COMPILE_THREAD)
            probers[name].submit(_prepare_probe, name, settings)
        else:
            probers[name] = crew.hire(fresh) if name == "disk-start" else shared()
    return probers


def _run_probes(probers: dict[str, Worker], settings: Settings, log: Callable[[str], None]) -> Json:
    results: Json = {}
    for name in probers.keys() & _PROBE_PREPARATIONS:  # Nothing is timed while these still compile.
        results[name] = probers[name].result_or(report.failed_probe)
    for name, worker in probers.items():
        results[name] = results.get(name) or worker.call_or(
            report.failed_probe, _probe, name, settings
        )
        log(report.brief_probe(name, results[name]))
    return {name: results[name] for name in probers}


def _prepare_probe(name: str, settings: Settings) -> None:
    _PROBE_PREPARATIONS[name](settings)


def _probe(name: str, settings: Settings) -> Json:
    try:
        return _PROBE_FUNCTIONS[name](settings)
    except Exception as error:
        if not race.is_refusal(error):
            raise
        return {"refused": str(error)}
    finally:
        torch.cuda.empty_cache()


def _times(entry: Entry) -> str:
    return "refused" if entry.refused else f"{entry.forward_ms:.2f} + {entry.backward_ms:.2f} ms"
