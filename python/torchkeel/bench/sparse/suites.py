"""The suites of `torchkeel bench sparse`."""

import itertools
from functools import partial

from torchkeel.bench import bandwidth
from torchkeel.bench.case import ERROR, Case, Clock, Comparison, Contender, Suite
from torchkeel.bench.sparse import probes
from torchkeel.bench.sparse.contenders import OURS, RIVALS, Problem
from torchkeel.bench.sparse.workloads import Settings


def suites(s: Settings) -> dict[str, Suite]:
    rivals = RIVALS if s.device == "cuda" else RIVALS[-1:]
    ours = [OURS[name] for name in dict.fromkeys(name for _, name in rivals)]
    peers = [peer for peer, _ in rivals]
    comparisons = [Comparison(peer.name, name, (peer.name,)) for peer, name in rivals]
    case = partial(Case, ours=ours, peers=peers, clock=Clock.GRAPH, times_wrong=True)
    found = {}
    for name, title in ("batches", "Several tokens"), ("one_token", "One token"):
        counts = [count for count in s.tokens if (count == 1) == (name == "one_token")]
        sizes = itertools.product(s.shapes, counts)
        cases = [case(f"{shape}, {n}", partial(Problem, shape, n, s)) for shape, n in sizes]
        if cases and "linear" in s.suites:
            found[name] = Suite(title, cases, {"µs": "{microseconds:.1f}"} | ERROR, comparisons)
    if "bandwidth" in s.suites:
        jobs = [Contender(job.__name__, job) for job in (probes.compress, probes.quantize_rows)]
        size, matrix = f"{s.bandwidth_size}x{s.bandwidth_size}", partial(probes.Matrix, s)
        cases = [Case(size, matrix, [*jobs, *bandwidth.COPIES], clock=Clock.GRAPH)]
        merge = bandwidth.beside_a_copy
        found["bandwidth"] = Suite("Packing a weight", cases, bandwidth.COLUMNS, merge=merge)
    return found
