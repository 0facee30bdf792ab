"""`torchkeel bench attention`: which suites run, and the form of their report."""

import functools
import math
import tempfile
from dataclasses import dataclass

from torchkeel.attention import explain
from torchkeel.bench.attention.probes import PROBES, fresh_environment
from torchkeel.bench.attention.suites import Sizes, declare
from torchkeel.bench.case import Entries, Json, Suite
from torchkeel.bench.harness import Harness
from torchkeel.bench.options import UsageError, option
from torchkeel.bench.report import Result
from torchkeel.testing.attention.workloads import WORKLOADS

_OTHERS = ("packed_documents", "learned_relative_bias", "causal_alibi")
_WORKLOADS = ("no_mask", *(workload.name for workload in WORKLOADS), *_OTHERS)
NAMES = (*declare(Sizes("cuda")), *PROBES)
DEFAULTS = {"cuda": [x for x in NAMES if x != "sdpa"], "cpu": ["sdpa", "cold-start", "memory"]}
_SINGLE_CASES = ("decoding", "block-mask", "host-time")  # The report has them among its probes.
_WITH_CPU_PEERS = ("sdpa", "small-calls", *_SINGLE_CASES)


@dataclass(frozen=True)
class Attention(Sizes):
    """Attention beside cuDNN, FlashAttention, flex and SDPA"""

    HEADING = "Batch {batch}, {heads} heads of {head_dim}, length {length}, {dtype}, on {backend}."
    suites: tuple[str, ...] = option("run only these", (), kind=NAMES, flag="--suite")
    workloads: tuple[str, ...] = option("run only these", (), kind=_WORKLOADS, flag="--workload")
    repeats: int = option("timed rounds", 7)
    workers: int | None = option("processes that compile at once")

    def measure(self, harness: Harness) -> Json:
        suites, probes = self._selection(harness)
        try:
            backend = explain(*self.layer(batch=1, heads=1, length=1).random_inputs()[:3]).backend
        except (TypeError, ValueError) as error:  # It does not take this dtype or head dimension.
            raise UsageError(error) from error
        # The context, a dozen tensors like the query, and PyTorch's dense mask of one head.
        query_bytes = math.prod(self.layer()[:4]) * self.layer().dtype.itemsize
        fitting = harness.workers_that_fit(2**30 + 12 * query_bytes + 16 * self.length**2)
        with tempfile.TemporaryDirectory(prefix="torchkeel-") as folder:
            # These start now, so that they have imported torch by the time they are needed.
            hire = functools.partial(harness.hire, fresh_environment(folder))
            shared = functools.cache(hire)
            probers = {name: hire() if name == "disk-start" else shared() for name in probes}
            harness.measure(suites, self.repeats, self.workers or fitting)
            for name, worker in probers.items():
                harness.probe(name, worker, functools.partial(PROBES[name], self.layer()))
        results = harness.results.items()
        single = {name: _probe(*x.rows.values()) for name, x in results if name in _SINGLE_CASES}
        found = {name: _suite(result) for name, result in results if name not in single}
        return {"backend": backend, "suites": found, "probes": harness.probes | single}

    def _selection(self, harness: Harness) -> tuple[dict[str, Suite], list[str]]:
        every = declare(self)
        offered = {k: {case.name.split()[0] for case in x.cases} for k, x in every.items()}
        names = self.suites or DEFAULTS[self.device]
        if self.workloads and not self.suites:  # Someone who names no suites wants just these.
            names = [name for name in names if offered.get(name, set()) & {*self.workloads}]
        for workload in self.workloads:
            if not {*names} & {*(homes := [x for x in every if workload in offered[x]])}:
                raise UsageError(f"the workload {workload} needs --suite {' or '.join(homes)}")
        suites = {name: every[name] for name in names if name in every}
        for name, suite in suites.items():
            if self.workloads and offered[name] & {*_WORKLOADS}:
                cases = [case for case in suite.cases if case.name.split()[0] in self.workloads]
                suite = suites[name] = suite._replace(cases=cases)
            peers = any(harness.admits(peer) for case in suite.cases for peer in case.peers)
            if peers and self.device == "cpu" and name not in _WITH_CPU_PEERS:
                raise UsageError(f"the peers of the suite {name} need a GPU. Add --no-peers")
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
