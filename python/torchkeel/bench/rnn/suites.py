"""What `torchkeel bench rnn` compares, and on which shapes."""

from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import torch

from torchkeel.bench.case import Case, Clock, Comparison, Contender, Suite
from torchkeel.bench.rnn import advantages, contenders
from torchkeel.testing.rnn.layers import Shape

CPU_THREADS = 2


class Group(NamedTuple):
    title: str
    shapes: tuple[Shape, ...]
    comparisons: tuple[Comparison, ...]  # The first word of a name is its row, for `--row`.
    calls_per_turn: int = 1  # One short call would mostly time the wait for its first launch.
    repeats_factor: int = 1


GROUPS = {
    "layers": Group(
        "Layers, forward + backward",
        (
            Shape("LSTM", 256, 128, 256),
            Shape("LSTM", 4096, 24, 256),
            Shape("LSTM", 4096, 32, 128),
            Shape("LSTM", 32, 512, 512),
            Shape("GRU", 256, 128, 256),
            Shape("GRU", 4096, 24, 256),
        ),
        (
            Comparison("cudnn", "tf32", ("cuDNN tf32",), target=2, least=1),
            Comparison("loop", "tf32", ("loop tf32",), target=8),
            Comparison("torchrl", "tf32", ("TorchRL tf32",), target=1),
            Comparison("tf32x3", "tf32x3", ("cuDNN ieee",), target=1),
            Comparison("ieee", "ieee", ("cuDNN ieee",), target=1),
            Comparison("default", "default", ("torch.nn",), target=1),
            Comparison("memory", "tf32", ("cuDNN tf32",), "kept_bytes", target=1, least=1),
        ),
    ),
    "step": Group(
        "One step, forward + backward unless it says forward",
        (Shape("LSTM", 4096, 1, 256),),
        tuple(
            Comparison(f"step {mode}", mode, (f"cell {mode}",), target=1)
            for mode in ("ieee forward", "tf32 forward", "ieee", "tf32")
        ),
        calls_per_turn=20,
        repeats_factor=5,  # The host bounds a step, and its times scatter far more than a GPU's.
    ),
    "gae": Group(
        "Advantages",
        (Shape("GAE", 4096, 128, 1),),
        (Comparison("gae", "gae", ("gae loop",), target=20),),
        calls_per_turn=10,
    ),
    "cpu": Group(
        f"The CPU with {CPU_THREADS} threads, forward + backward",
        (Shape("LSTM", 64, 32, 128), Shape("GRU", 64, 32, 128)),
        (
            Comparison("cpu", "ieee", ("loop ieee", "hoisted loop"), target=2),
            Comparison("cpu torch.nn", "ieee", ("torch.nn",)),
        ),
    ),
}


def row_of(comparison: Comparison) -> str:
    return comparison.name.split()[0]


ROWS = tuple(dict.fromkeys(row_of(x) for group in GROUPS.values() for x in group.comparisons))


@dataclass(frozen=True)
class Settings:
    device: str
    rows: tuple[str, ...]
    shapes: tuple[Shape, ...] = ()  # In place of each group's.
    repeats: int = 10  # Even, so that both orders of the contenders count equally.
    peers: bool = True
    graphs: bool = False


REFERENCE_SETTINGS = {"cuda": Settings("cuda", ROWS), "cpu": Settings("cpu", ("cpu",))}


def suites(settings: Settings) -> dict[str, Suite]:
    found = {name: _suite(name, group, settings) for name, group in GROUPS.items()}
    return {name: suite for name, suite in found.items() if suite.comparisons}


def _suite(name: str, group: Group, settings: Settings) -> Suite:
    def contender(side: str) -> Contender:
        needs = "torchrl" if side.startswith("TorchRL") else None
        return Contender(side, methodcaller("run", side, group.calls_per_turn), needs=needs)

    comparisons = [each for each in group.comparisons if row_of(each) in settings.rows]
    ours = [*map(contender, dict.fromkeys(each.ours for each in comparisons))]
    peers = [*map(contender, dict.fromkeys(peer for each in comparisons for peer in each.peers))]
    device = "cpu" if name == "cpu" else settings.device
    clock = Clock.HOST if device == "cpu" else Clock.GRAPH if settings.graphs else Clock.IDLE
    case = partial(Case, clock=clock, repeats_factor=group.repeats_factor, checks_early=True)
    cases = {}
    for shape in settings.shapes or group.shapes:
        shape = shape._replace(steps=1) if name == "step" else shape
        labels = {"gae": f"gae {shape.batch}x{shape.steps}", "cpu": f"{shape}, CPU"}
        label = labels.get(name, str(shape))
        cases[label] = case(label, partial(_problem, name, shape, device), ours, peers)
    columns = {"ms": "{milliseconds:.3f}", "relative\nerror": "{relative_error:.1e}"}
    if any(each.measure == "kept_bytes" for each in comparisons):
        columns["bytes kept"] = "{kept_bytes:,}"
    return Suite(group.title, list(cases.values()), columns, comparisons)


def _problem(group: str, shape: Shape, device: str) -> advantages.Problem | contenders.Problem:
    torch.set_num_threads(CPU_THREADS)
    return (advantages.Problem if group == "gae" else contenders.Problem)(shape, device)
