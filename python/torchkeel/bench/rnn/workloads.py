"""What `torchkeel bench rnn` compares, and on which shapes."""

from dataclasses import dataclass
from typing import NamedTuple

from torchkeel.bench.rnn.layers import Shape

RESET_RATE = 0.03
CPU_THREADS = 2

SHAPES = {
    "layers": (
        Shape("LSTM", 256, 128, 256),
        Shape("LSTM", 4096, 24, 256),
        Shape("LSTM", 4096, 32, 128),
        Shape("LSTM", 32, 512, 512),
        Shape("GRU", 256, 128, 256),
        Shape("GRU", 4096, 24, 256),
    ),
    "step": (Shape("LSTM", 4096, 1, 256),),
    "gae": (Shape("GAE", 4096, 128, 1),),
    "cpu": (Shape("LSTM", 64, 32, 128), Shape("GRU", 64, 32, 128)),
}


class Comparison(NamedTuple):
    row: str  # What selects it on the command line.
    group: str  # Of SHAPES.
    ours: str
    peers: tuple[str, ...]  # The best of them counts.
    target: float | None  # For the geometric mean of the ratios.
    least: float | None = None  # For each ratio.
    measure: str = "milliseconds"


COMPARISONS = (
    Comparison("cudnn", "layers", "tf32", ("cuDNN tf32",), target=2, least=1),
    Comparison("loop", "layers", "tf32", ("loop tf32",), target=8),
    Comparison("tf32x3", "layers", "tf32x3", ("cuDNN ieee",), target=1),
    Comparison("ieee", "layers", "ieee", ("cuDNN ieee",), target=1),
    Comparison("default", "layers", "default", ("torch.nn",), target=1),
    Comparison("step", "step", "ieee forward", ("cell ieee forward",), target=1),
    Comparison("step", "step", "tf32 forward", ("cell tf32 forward",), target=1),
    Comparison("step", "step", "ieee", ("cell ieee",), target=1),
    Comparison("step", "step", "tf32", ("cell tf32",), target=1),
    Comparison("gae", "gae", "gae", ("gae loop",), target=20),
    Comparison("cpu", "cpu", "ieee", ("loop ieee", "hoisted loop"), target=2),
    Comparison("cpu", "cpu", "ieee", ("torch.nn",), target=None),
    Comparison("memory", "layers", "tf32", ("cuDNN tf32",), 1, least=1, measure="kept_bytes"),
)
ROWS = tuple(dict.fromkeys(comparison.row for comparison in COMPARISONS))


class Case(NamedTuple):
    group: str
    shape: Shape

    def __str__(self) -> str:
        if self.group == "gae":
            return f"gae {self.shape.batch}x{self.shape.steps}"
        return f"{self.shape}, CPU" if self.group == "cpu" else str(self.shape)


@dataclass(frozen=True)
class Settings:
    device: str
    rows: tuple[str, ...]
    shapes: tuple[Shape, ...] = ()  # In place of SHAPES.
    repeats: int = 10  # Even, so that both orders of the contenders count equally.
    peers: bool = True
    graphs: bool = False

    def comparisons(self) -> list[Comparison]:
        return [comparison for comparison in COMPARISONS if comparison.row in self.rows]

    def cases(self, group: str) -> list[Case]:
        chosen = list(self.shapes)
        if group == "step":
            chosen = [shape._replace(steps=1) for shape in chosen]
        elif group == "gae":
            chosen = [shape._replace(cell="GAE", hidden=1) for shape in chosen]
        return [Case(group, shape) for shape in dict.fromkeys(chosen or SHAPES[group])]

    def contenders(self, case: Case) -> list[str]:
        comparisons = [each for each in self.comparisons() if each.group == case.group]
        peers = [peer for each in comparisons for peer in each.peers if self.peers]
        return list(dict.fromkeys([*(each.ours for each in comparisons), *peers]))

    def device_of(self, case: Case) -> str:
        return "cpu" if case.group == "cpu" else self.device
