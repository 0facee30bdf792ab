"""`torchkeel bench sparse`: its options, its suites and the form of its report."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from torchkeel.bench import bandwidth
from torchkeel.bench.case import Case, Clock, Comparison, Contender, Json, Suite
from torchkeel.bench.harness import Family, Harness
from torchkeel.bench.options import Pattern, option
from torchkeel.bench.sparse import contenders
from torchkeel.bench.sparse.contenders import Matrix, Product, memory

SUITES = ("linear", "published", "bandwidth", "memory")
LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
# A layer each of Gemma 2 2B, Phi-3-mini, Qwen2.5-7B, Llama 2 13B and Llama 3 70B.
PUBLISHED = ((9216, 2304), (9216, 3072), (3584, 18944), (5120, 5120), (8192, 8192))
PUBLISHED_TOKENS = (1, 32, 300, 4096, 50000)
BYTES_PER_WORKER = 8 * 2**30  # The float64 reference of the largest usual weight takes 5 GiB.
_SHAPE = Pattern("OUTxIN", "4096x14336", "NxN")
Rivals = Sequence[tuple[Any, Contender, Contender]]


@dataclass(frozen=True)
class Sparse(Family):
    """Sparse linear layers beside nn.Linear, dense FP8, cuSPARSELt and torchao"""

    HEADING = "Activations and nn.Linear in {dtype}."
    suites: tuple[str, ...] = option("only these", SUITES, ("linear", "memory"), SUITES, "--suite")
    shapes: tuple[Any, ...] = option("the weights", LLAMA_3_8B, LLAMA_3_8B[-1:], _SHAPE, "--shape")
    tokens: tuple[int, ...] = option("rows of the input", (1, 16, 128, 1024, 8192), cpu=(1,))
    dtype: str = option("the activations' type", "bfloat16", "float32", ("bfloat16", "float32"))
    bandwidth_size: int = option("the side of the bandwidth suite's matrix", 8192)
    repeats: int = option("timed rounds", 8)

    def measure(self, harness: Harness) -> Json:
        harness.pool.append(worker := harness.hire())
        harness.measure(self.declare(), self.repeats, harness.workers_that_fit(BYTES_PER_WORKER))
        if "memory" in self.suites:
            harness.probe("memory", worker, partial(memory, self.shapes[-1], *self._place))
        groups = {name: x.report() for name, x in harness.results.items() if name != "bandwidth"}
        probes = {}
        if "bandwidth" in self.suites:
            (entries,) = harness.results["bandwidth"].rows.values()
            found = ({"problem": x["problem"]} for x in entries.values() if x["problem"])
            probes["bandwidth"] = next(found, {"size": self.bandwidth_size, "operations": entries})
        return {"groups": groups, "probes": probes | harness.probes}

    def declare(self) -> dict[str, Suite]:
        side, found = self.bandwidth_size, {}
        if "linear" in self.suites:
            rivals = contenders.RIVALS if self.device == "cuda" else contenders.RIVALS[-1:]
            several, one = [n for n in self.tokens if n > 1], {1} & {*self.tokens}
            found["batches"] = self._products("Several tokens", self.shapes, several, rivals)
            found["one_token"] = self._products("One token", self.shapes, one, rivals)
        if "published" in self.suites:
            rivals = (("linear", contenders.DEFAULT_LAYER, contenders.LINEAR),)
            found["published"] = self._products("Other models", PUBLISHED, PUBLISHED_TOKENS, rivals)
        if "bandwidth" in self.suites:
            jobs = (Contender(name, methodcaller(name)) for name in ("compress", "quantize_rows"))
            case = bandwidth.case(f"{side}x{side}", partial(Matrix, side, *self._place), *jobs)
            found["bandwidth"] = Suite("Packing a weight", [case], merge=bandwidth.beside_a_copy)
        return {name: suite for name, suite in found.items() if suite.cases}

    @property
    def _place(self) -> tuple[torch.dtype, str]:
        return getattr(torch, self.dtype), self.device

    def _products(self, title: str, shapes: Any, counts: Iterable[int], rivals: Rivals) -> Suite:
        ours, peers = ([*dict.fromkeys(each[side] for each in rivals)] for side in (1, 2))
        case, cases = partial(Case, ours=ours, peers=peers, clock=Clock.GRAPH, times_wrong=True), []
        for (rows, columns), tokens in itertools.product(shapes, counts):
            facts = {"out_features": rows, "in_features": columns, "tokens": tokens}
            inputs = partial(Product, (rows, columns), tokens, *self._place)
            cases.append(case(f"{rows}x{columns}, {tokens}", inputs, facts=facts))
        ratios = [Comparison(name, own.name, (peer.name,)) for name, own, peer in rivals]
        return Suite(title, cases, ratios)
