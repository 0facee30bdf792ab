"""The suites of `torchkeel bench sparse`."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from torchkeel.bench import bandwidth
from torchkeel.bench.case import ERROR, Case, Clock, Comparison, Contender, Suite
from torchkeel.bench.sparse import probes
from torchkeel.bench.sparse.contenders import OURS, RIVALS, Problem

SUITES = ("linear", "bandwidth", "memory")


class Shape(NamedTuple):
    out_features: int
    in_features: int

    def __str__(self) -> str:
        return f"{self.out_features}x{self.in_features}"


@dataclass(frozen=True)
class Settings:
    device: str
    dtype: torch.dtype  # Of the activations, the outputs and the dense layer.
    shapes: tuple[Shape, ...]
    tokens: tuple[int, ...]
    suites: tuple[str, ...]
    bandwidth_size: int = 8192
    repeats: int = 8  # Even, so that both orders of the contenders count equally.
    peers: bool = True


LLAMA_3_8B = (Shape(6144, 4096), Shape(4096, 4096), Shape(28672, 4096), Shape(4096, 14336))
REFERENCE_SETTINGS = {
    "cuda": Settings("cuda", torch.bfloat16, LLAMA_3_8B, (1, 16, 128, 1024, 8192), SUITES),
    "cpu": Settings("cpu", torch.float32, LLAMA_3_8B[-1:], (1,), ("linear", "memory")),
}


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
        cases = [case(f"{x}, {n}", partial(Problem, x, n, s.dtype, s.device)) for x, n in sizes]
        if cases and "linear" in s.suites:
            found[name] = Suite(title, cases, {"µs": "{microseconds:.1f}"} | ERROR, comparisons)
    if "bandwidth" in s.suites:
        jobs = [Contender(job.__name__, job) for job in (probes.compress, probes.quantize_rows)]
        side = s.bandwidth_size
        matrix = partial(probes.Matrix, side, s.dtype, s.device)
        cases = [Case(f"{side}x{side}", matrix, [*jobs, *bandwidth.COPIES], clock=Clock.GRAPH)]
        merge = bandwidth.beside_a_copy
        found["bandwidth"] = Suite("Packing a weight", cases, bandwidth.COLUMNS, merge=merge)
    return found
