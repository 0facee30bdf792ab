"""Runs the sparse benchmark and gathers its report.

Compiling, and capturing a graph of each of cuSPARSELt's algorithms, take longer than timing. So
worker processes prepare their cases all at once, and then each in turn has the device to itself.
"""

import itertools

import torch

from torchkeel.bench import report
from torchkeel.bench.report import Json
from torchkeel.bench.sparse import probes, race
from torchkeel.bench.sparse.contenders import RIVALS
from torchkeel.bench.sparse.race import Entry
from torchkeel.bench.sparse.workloads import Settings, Shape
from torchkeel.bench.worker import Crew, cores, deal

# The float64 reference of the largest usual weight takes about 5 GiB.
BYTES_PER_WORKER = 8 * 2**30

_PROBES = {"bandwidth": probes.bandwidth, "memory": probes.memory}


def run(settings: Settings, crew: Crew) -> Json:
    def failed(problem: str) -> dict[str, Entry]:
        return {name: Entry(problem=problem) for name in race.names(settings)}

    wanted = "linear" in settings.suites
    cases = list(itertools.product(settings.shapes, settings.tokens)) if wanted else []
    pool = [crew.hire() for _ in range(_worker_count(settings, len(cases)))]
    owners = dict.fromkeys(cases, pool[0])
    if len(pool) > 1:
        for case, worker in deal(pool, _prepare, cases, settings):
            owners[case] = worker
            worker.result_or(failed)  # Alone on the device, a case may yet succeed.
        crew.log(f"Prepared {len(cases)} cases")

    rows, measured = [], {}
    for case, worker in owners.items():
        entries = worker.call_or(failed, race.race, *case, settings)
        rows.append(make_row(*case, entries, settings))
        crew.log(f"{label(rows[-1])}: {report.brief(entries, '{0.microseconds:.1f}'.format)}")
    for name in (name for name in _PROBES if name in settings.suites):
        measured[name] = pool[0].call_or(report.failed_probe, _PROBES[name], settings)
        crew.log(f"{name}: {measured[name].get('problem', 'done')}")
    return make_report(settings, rows, measured)


def _worker_count(settings: Settings, cases: int) -> int:
    if settings.device != "cuda":
        return 1
    return max(1, min(cases, cores(), torch.cuda.mem_get_info()[0] // BYTES_PER_WORKER))


def _prepare(case: tuple[Shape, int], settings: Settings) -> None:
    race.prepare(*case, settings)


def make_row(shape: Shape, tokens: int, entries: dict[str, Entry], settings: Settings) -> Json:
    """A speed-up is a peer's time over that of its rival of ours. A wrong output earns none."""

    def speedup(ours: Entry, peer: Entry) -> float | None:
        return None if ours.problem else report.ratio(peer.microseconds, ours.microseconds)

    return {
        **shape._asdict(),
        "tokens": tokens,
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
        "settings": {**vars(settings), "dtype": str(settings.dtype).removeprefix("torch.")},
        "groups": {name: _summarize(group) for name, group in groups.items() if group},
        "probes": measured,
    }


def _summarize(rows: list[Json]) -> Json:
    peers = rows[0]["speedup"]
    summaries = {peer: report.summary([row["speedup"][peer] for row in rows]) for peer in peers}
    return {
        "rows": rows,
        **{
            statistic: {peer: summaries[peer][statistic] for peer in peers}
            for statistic in ("geometric_mean", "minimum")
        },
    }


def problems(results: Json) -> list[str]:
    """Everything that failed or gave a wrong result."""
    rows = (row for group in results["groups"].values() for row in group["rows"])
    return report.failures((label(row), row["contenders"]) for row in rows) + [
        f"{name}: {probe['problem']}"
        for name, probe in results["probes"].items()
        if "problem" in probe
    ]


def label(row: Json) -> str:
    return "{out_features}x{in_features}, {tokens}".format(**row)
