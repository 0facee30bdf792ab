"""Runs the sparse benchmark and gathers its report."""

import torch

from torchkeel.bench import report
from torchkeel.bench.contest import Contest
from torchkeel.bench.report import Json
from torchkeel.bench.sparse import probes, race
from torchkeel.bench.sparse.contenders import RIVALS
from torchkeel.bench.sparse.race import Entry
from torchkeel.bench.sparse.workloads import Case, Settings, Shape
from torchkeel.bench.worker import Crew
from torchkeel.env._host import cores

# The float64 reference of the largest usual weight takes about 5 GiB.
BYTES_PER_WORKER = 8 * 2**30

_PROBES = {"bandwidth": probes.bandwidth, "memory": probes.memory}


def run(settings: Settings, crew: Crew) -> Json:
    def failed(case: Case, problem: str) -> dict[str, Entry]:
        return {name: Entry(problem=problem) for name in race.names(settings)}

    shapes = settings.shapes if "linear" in settings.suites else ()
    cases = [Case(shape, tokens) for shape in shapes for tokens in settings.tokens]
    pool = [crew.hire() for _ in range(_worker_count(settings, len(cases)))]
    contest = Contest(crew, pool, settings, failed, "{0.microseconds:.1f}".format)
    if len(pool) > 1:
        # Alone on the device, a case that has failed may yet succeed.
        contest.prepare(race.prepare, cases, second_chance=True)
    rows = [make_row(case, contest.race(race.race, case), settings) for case in cases]

    measured = {}
    for name in (name for name in _PROBES if name in settings.suites):
        measured[name] = pool[0].call_or(report.failed_probe, _PROBES[name], settings)
        crew.log(report.brief_probe(name, measured[name]))
    return make_report(settings, rows, measured)


def _worker_count(settings: Settings, cases: int) -> int:
    if settings.device != "cuda":
        return 1
    return max(1, min(cases, cores(), torch.cuda.mem_get_info()[0] // BYTES_PER_WORKER))


def make_row(case: Case, entries: dict[str, Entry], settings: Settings) -> Json:
    """A speed-up is a peer's time over that of its rival of ours. A wrong output earns none."""

    def speedup(ours: Entry, peer: Entry) -> float | None:
        return None if ours.problem else report.ratio(peer.microseconds, ours.microseconds)

    return {
        **case.shape._asdict(),
        "tokens": case.tokens,
        "contenders": report.as_json(entries),
        "speedup": {
            peer: speedup(entries[ours], entries[peer])
            for peer, ours in RIVALS[settings.device].items()
            if peer in entries
        },
    }


def make_report(settings: Settings, rows: list[Json], measured: Json) -> Json:
    groups = {
        "batches": [row for row in rows if row["tokens"] > 1],
        "one_token": [row for row in rows if row["tokens"] == 1],
    }
    return {
        **report.environment(settings.device),
        "settings": report.settings_as_json(settings),
        "groups": {name: _summarize(group) for name, group in groups.items() if group},
        "probes": measured,
    }


def _summarize(rows: list[Json]) -> Json:
    speedups = [row["speedup"] for row in rows]
    return {"rows": rows, **report.summaries(speedups, columns=speedups[0])}


def problems(results: Json) -> list[str]:
    """Everything that failed or gave a wrong result."""
    rows = (row for group in results["groups"].values() for row in group["rows"])
    cases = ((label(row), row["contenders"]) for row in rows)
    return report.failures(cases) + report.probe_failures(results["probes"])


def label(row: Json) -> str:
    return str(Case(Shape(row["out_features"], row["in_features"]), row["tokens"]))
