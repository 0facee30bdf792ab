"""`torchkeel bench rnn`: what it compares on which shapes, and the form of its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

from torchkeel.bench.case import Case, Clock, Comparison, Contender, Json, Suite
from torchkeel.bench.harness import Family, Harness
from torchkeel.bench.options import Pattern, UsageError, option, require_on_cpu
from torchkeel.bench.rnn.contenders import CPU_THREADS, Advantages, Layer
from torchkeel.env._host import cores
from torchkeel.testing.rnn.layers import Shape

MAX_WORKERS = 8  # Each holds a float64 reference of up to 8 GB on the GPU.

LAYERS = (
    Shape("LSTM", 256, 128, 256),
    Shape("LSTM", 4096, 24, 256),
    Shape("LSTM", 4096, 32, 128),
    Shape("LSTM", 32, 512, 512),
    Shape("GRU", 256, 128, 256),
    Shape("GRU", 4096, 24, 256),
)
PUBLISHED = {
    Shape("LSTM", 2, 128, 128, features=512): "float32",  # CleanRL
    Shape("GRU", 32, 32, 512): "float32",  # Sample Factory
    Shape("LSTM", 4, 128, 1024, features=512, layers=2): "float32",  # rl_games
    Shape("LSTM", 1024, 24, 256, features=48): "float32",  # rsl_rl
    Shape("GRU", 8192, 16, 64): "float32",  # Many small agents
    Shape("LSTM", 1, 256, 32, features=8): "float32",  # A forecaster
    Shape("LSTM", 32, 400, 1024, bidirectional=True): "float16",  # Deep Speech 2
    Shape("GRU", 32, 1000, 512): "bfloat16",  # WaveRNN
    Shape("LSTM", 20, 35, 650, layers=2): "float32",  # A language model of Penn Treebank
    Shape("LSTM", 128, 50, 1024): "float16",  # GNMT
    Shape("LSTM", 128, 64, 2048): "float16",  # A wide language model
    Shape("LSTM", 256, 16, 4096, features=1024): "bfloat16",  # OpenAI Five
}


class Group(NamedTuple):
    title: str
    shapes: Sequence[Shape]
    label: str = "{shape}"
    laps: int = 1
    repeats_factor: int = 1


GROUPS = {
    "layers": Group("Layers", LAYERS),
    "real": Group("Layers of other programs, without resets", [*PUBLISHED], "{shape}, {dtype}"),
    "packed": Group("Lengths spread evenly, without resets", [Shape("LSTM", 2048, 64, 256)]),
    # The host bounds a step, and its times scatter far more than a GPU's.
    "step": Group("One step", [Shape("LSTM", 4096, 1, 256)], laps=20, repeats_factor=5),
    "gae": Group("Advantages", [Shape("GAE", 4096, 128, 1)], "gae {shape.batch}x{shape.steps}", 10),
    "cpu": Group("Two threads", [Shape(x, 64, 32, 128) for x in ("LSTM", "GRU")], "{shape}, CPU"),
}
_STEPS = ("ieee forward", "tf32 forward", "ieee", "tf32")
# The first word of a name is its row, for `--row`. A row's group has its name, or is "layers".
COMPARISONS = (
    Comparison("cudnn", "tf32", ("cuDNN tf32",), target=4, least=2),
    Comparison("loop", "tf32", ("loop tf32",), target=8),
    Comparison("torchrl", "tf32", ("TorchRL tf32",), target=2),
    Comparison("tf32x3", "tf32x3", ("cuDNN ieee",), target=1),
    Comparison("ieee", "ieee", ("cuDNN ieee",), target=1),
    Comparison("default", "default", ("torch.nn",), target=1),
    Comparison("memory", "tf32", ("cuDNN tf32",), "kept_bytes", target=1, least=1),
    Comparison("real", "default", ("torch.nn",), target=2, least=1),
    Comparison("packed", "packed", ("default",), target=1.5),
    *(Comparison(f"step {mode}", mode, (f"cell {mode}",), target=1) for mode in _STEPS),
    Comparison("gae", "gae", ("gae loop",), target=20),
    Comparison("cpu", "ieee", ("loop ieee", "hoisted loop"), target=2),
    Comparison("cpu torch.nn", "ieee", ("torch.nn",)),
)
ROWS = tuple(dict.fromkeys(each.name.split()[0] for each in COMPARISONS))
_SHAPE = Pattern("CELL:BATCHxSTEPSxHIDDEN", "gru:256x128x256", "(LSTM|GRU):NxNxN")


@dataclass(frozen=True)
class Recurrent(Family):
    """LSTM, GRU and gae beside cuDNN, TorchRL, torch.nn's cells and loops over steps"""

    HEADING = "Forward + backward, {launches}. torch.nn's layers and cells run without resets."
    rows: tuple[str, ...] = option("run only these", ROWS, ("cpu",), ROWS, "--row")
    shapes: tuple[Any, ...] = option("shapes for every row", (), kind=_SHAPE, flag="--workload")
    repeats: int = option("timed rounds", 10)
    graphs: bool = option("replay every contender on the GPU from a CUDA graph", False)

    def measure(self, harness: Harness) -> Json:
        if self.device == "cpu":
            require_on_cpu("--row", self.rows, ("cpu", "step", "gae"))
            if self.graphs:
                raise UsageError("--graphs needs a GPU")
        harness.measure(self.declare(), self.repeats, min(MAX_WORKERS, cores() // CPU_THREADS or 1))
        cases, comparisons = [], []
        for group, result in harness.results.items():
            cases += [{"name": k, "group": group, "contenders": x} for k, x in result.rows.items()]
            for each in result.comparisons:
                place = {"row": each.name.split()[0], "group": group}
                comparisons.append(place | each._asdict() | result.summary(each))
        threads = {"hardware": f"{CPU_THREADS} threads"} if self.device == "cpu" else {}
        launches = "from CUDA graphs" if self.graphs else "eager"
        return {**threads, "launches": launches, "cases": cases, "comparisons": comparisons}

    def declare(self) -> dict[str, Suite]:
        found: dict[str, list[Comparison]] = {}
        for each in COMPARISONS:
            if (row := each.name.split()[0]) in self.rows:
                found.setdefault(row if row in GROUPS else "layers", []).append(each)
        return {name: self._suite(name, GROUPS[name], ratios) for name, ratios in found.items()}

    def _suite(self, name: str, group: Group, ratios: list[Comparison]) -> Suite:
        def contender(side: str) -> Contender:
            needs = "torchrl" if side.startswith("TorchRL") else None
            return Contender(side, methodcaller("run", side), needs=needs)

        ours = [*map(contender, dict.fromkeys(each.ours for each in ratios))]
        peers = [*map(contender, dict.fromkeys(peer for each in ratios for peer in each.peers))]
        device = "cpu" if name == "cpu" else self.device
        clock = Clock.HOST if device == "cpu" else Clock.GRAPH if self.graphs else Clock.IDLE
        cases = {}
        for shape in [Shape(*fields) for fields in self.shapes] or group.shapes:
            shape = shape._replace(steps=1) if name == "step" else shape
            dtype = PUBLISHED.get(shape, "float32") if name == "real" else "float32"
            inputs = partial(Advantages if name == "gae" else Layer, shape, device, dtype, name)
            label = group.label.format(shape=shape, dtype=dtype)
            cases[label] = Case(label, inputs, ours, peers, clock, *group[3:], checks_early=True)
        return Suite(group.title, [*cases.values()], ratios)
