"""Attention beside cuDNN, FlashAttention, flex and SDPA"""

import functools
import tempfile
from dataclasses import replace

import torch

from torchkeel.attention import explain
from torchkeel.bench.attention.probes import PROBES, fresh_environment
from torchkeel.bench.attention.settings import REFERENCE_SETTINGS, Settings
from torchkeel.bench.attention.suites import SUITES, WORKLOAD_NAMES
from torchkeel.bench.case import Entries, Json, Suite
from torchkeel.bench.harness import Harness
from torchkeel.bench.report import Result
from torchkeel.cli.bench.shared import Family, Option
from torchkeel.cli.common import CommandError

DEFAULT_SUITES = {
    "cuda": [*(name for name in SUITES if name != "sdpa"), *PROBES],
    "cpu": ["sdpa", "cold-start", "memory"],
}
_SINGLE_CASES = ("decoding", "block-mask", "host-time")  # The report has them among its probes.
_OPTIONS = (
    Option("--suite", "run only these", [*SUITES, *PROBES], many=True, field="suites"),
    Option("--workload", "run only these", WORKLOAD_NAMES, many=True, field="workloads"),
    Option("--dtype", "the operands' type", ["bfloat16", "float16", "float32"]),
    Option("--batch", "sequences"),
    Option("--heads", "query heads"),
    Option("--length", "tokens in a sequence"),
    Option("--head-dim", "features in a head"),
    Option("--repeats", "timed rounds"),
    Option("--head-dims", "for cudnn-shapes", many=True),
    Option("--lengths", "for cudnn-shapes (default: 1/4, 1 and 2 times the length)", many=True),
    Option("--autotune", "compile flex with max-autotune, which is slow", bool),
    Option("--workers", "processes that compile at once"),
)


def measure(harness: Harness, s: Settings) -> Json:
    s = replace(s, dtype=getattr(torch, str(s.dtype).removeprefix("torch.")))
    suites, probes = _selection(harness, s)
    try:
        backend = explain(*replace(s, batch=1, heads=1, length=1).random_inputs()[:3]).backend
    except (TypeError, ValueError) as error:  # It does not take this dtype or head dimension.
        raise CommandError(error) from error
    # The context, a dozen tensors like the query, and PyTorch's dense mask of one head.
    query_bytes = s.batch * s.heads * s.length * s.head_dim * s.dtype.itemsize
    workers = s.workers or harness.workers_that_fit(2**30 + 12 * query_bytes + 16 * s.length**2)
    with tempfile.TemporaryDirectory(prefix="torchkeel-") as folder:
        # These start now, so that they have imported torch by the time they are needed.
        hire = functools.partial(harness.hire, fresh_environment(folder))
        shared = functools.cache(hire)
        probers = {name: hire() if name == "disk-start" else shared() for name in probes}
        harness.measure(suites, s.repeats, workers)
        for name, worker in probers.items():
            harness.probe(name, PROBES[name], worker, s)
    results = harness.results.items()
    single = {name: _probe(*x.rows.values()) for name, x in results if name in _SINGLE_CASES}
    return {
        "backend": backend,
        "suites": {name: _suite(result) for name, result in results if name not in single},
        "probes": harness.probes | single,
    }


def _selection(harness: Harness, s: Settings) -> tuple[dict[str, Suite], list[str]]:
    def offers(suite: Suite) -> set[str]:
        return {case.name.split()[0] for case in suite.cases} & {*WORKLOAD_NAMES}

    every = {name: declare(s) for name, declare in SUITES.items()}
    names = s.suites or DEFAULT_SUITES[s.device]
    if s.workloads and not s.suites:  # Someone who names workloads and no suites wants just those.
        names = [name for name in names if name in every and offers(every[name])]
    suites = {name: every[name] for name in names if name in every}
    for workload in s.workloads:
        homes = [name for name, suite in every.items() if workload in offers(suite)]
        if not suites.keys() & homes:
            raise CommandError(f"the workload {workload} needs --suite {' or '.join(homes)}")
    for name, suite in suites.items():
        if s.workloads and offers(suite):
            cases = [case for case in suite.cases if case.name.split()[0] in s.workloads]
            suite = suites[name] = suite._replace(cases=cases)
        peers = any(harness.admits(peer) for case in suite.cases for peer in case.peers)
        if peers and s.device != "cuda" and name not in ("sdpa", "small-calls", *_SINGLE_CASES):
            raise CommandError(f"the peers of the suite {name} need a GPU. Add --no-peers")
    wanted = {*names, "cold-start"} if "disk-start" in names else names
    return {k: x for k, x in suites.items() if x.cases}, [x for x in PROBES if x in wanted]


def _suite(result: Result) -> Json:
    def row(name: str, entries: Entries) -> Json:
        against = {each.name: each.best_peer(entries) for each in result.comparisons}
        others = [side for side in entries if side != "ours"]
        peer = entries[against.get("total") or others[0]] if others else None
        speedup = result.speedup(name)
        return {
            "workload": name,
            "ours": entries["ours"],
            "peer": peer,  # The fastest.
            "peers": {side: entries[side] for side in others},
            "against": against,
            "speedup": speedup if any(speedup.values()) else None,
            **{f"peer_{x}": peer[x] for x in ("kernel_options", "trials") if peer and x in peer},
        }

    rows = [row(name, entries) for name, entries in result.rows.items()]
    return {
        "peer": " or ".join(result.contenders[1:]),
        "rows": rows,
        "rows_compared": sum(bool(row["speedup"]) for row in rows),
        **{name: x if any(x.values()) else None for name, x in result.means().items()},
    }


def _probe(entries: Entries) -> Json:
    own, peer = [x for name, x in entries.items() if name != "flex"], entries.get("flex", {})
    if faults := {key: x[key] for x in own for key in ("problem", "refused") if x[key]}:
        return faults
    if copy := entries.get("copy"):
        return {
            **own[0]["shape"],
            "copy_bytes_per_second": copy["bytes_per_second"],
            "rated_bytes_per_second": copy["rated_bytes_per_second"],
            "caches": {name: entry for name, entry in entries.items() if entry is not copy},
        }
    sides = {"ours": own[0], **({"peer": peer} if peer.get("milliseconds") else {})}
    measures = [x for x in ("milliseconds", "microseconds", "peak_bytes") if x in own[0]]
    return {
        **own[0].get("shape", {}),
        **{measure: {side: sides[side][measure] for side in sides} for measure in measures},
        **({"peer_problem": peer["problem"]} if peer.get("problem") else {}),
    }


_HEADING = "Batch {batch}, {heads} heads of {head_dim}, length {length}, {dtype}, on {backend}."
FAMILY = Family(_OPTIONS, REFERENCE_SETTINGS, measure, _HEADING)
