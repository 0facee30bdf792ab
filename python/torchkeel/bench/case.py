"""What a benchmark declares. `harness` runs it.

Cases are sent to worker processes, so their functions must be a module's own, or partials of them.
"""

import contextlib
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
Call = Callable[[], Any]
# By contender: its "milliseconds", "problem" and "refused", and whatever figures it adds.
Entries = dict[str, Json]


class Clock(enum.Enum):
    """How a turn is timed on a GPU. The CPU has only the wall clock."""

    QUEUED = "by CUDA events, with launches hidden behind the turn before"
    IDLE = "by CUDA events, from an idle device, so that launches count"
    GRAPH = "by CUDA events, replayed from a CUDA graph"
    HOST = "by the wall clock, from an idle device"


class Run(NamedTuple):
    """A contender that is ready to run on a case's inputs."""

    calls: Sequence[Call]  # A turn makes them all, and its time is divided among them.
    check: Callable[[Any], Json]  # Gives figures of a result's error, or raises Mismatch.
    backward: Callable[[Any], Any] | None = None  # Continues from the result, and is timed apart.
    figures: Callable[[Json], Json] = lambda _: {}  # More of them, given the entry with its times.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def once(self) -> Any:
        with self.context():
            result = self.calls[-1]()
            return self.backward(result) if self.backward else result

    def adding(self, figures: Callable[[Json], Json]) -> "Run":
        return self._replace(figures=lambda entry: self.figures(entry) | figures(entry))


class Contender(NamedTuple):
    name: str
    make: Callable[[Any], Run]  # From the case's inputs, outside the timing.
    refusal: str | None = None  # A pattern of the errors by which it declines a case.
    needs: str | None = None  # Of OPTIONAL_PEERS.
    compile_seconds: int = 0  # Roughly. The slowest cases are started first.
    prepare: Callable[[Any], object] | None = None  # Compiles it, if a run is not the way to.


class Case(NamedTuple):
    name: str
    inputs: Callable[[], Any]  # Gives the same values each time.
    ours: Sequence[Contender]
    peers: Sequence[Contender] = ()
    clock: Clock = Clock.QUEUED
    laps: int = 1  # Of a run's calls in a turn, to hide the cost of starting one.
    repeats_factor: int = 1  # For times that scatter.
    with_peak: bool = False  # Whether each entry gets the "peak_bytes" of a run.
    times_wrong: bool = False  # Whether a contender that fails its check is timed all the same.
    checks_early: bool = False  # While other cases compile, if the check is slow but small.
    environment: Mapping[str, str] | None = None  # Which gives it a process of its own.
    facts: Json | None = None  # For its row of the report.

    @property
    def contenders(self) -> list[Contender]:
        return [*self.ours, *self.peers]


class Comparison(NamedTuple):
    """A column of ratios: the best of `peers` over `ours`."""

    name: str
    ours: str
    peers: tuple[str, ...]
    measure: str = "milliseconds"
    target: float | None = None  # For the geometric mean of the ratios.
    least: float | None = None  # For each ratio.

    def best_peer(self, entries: Entries) -> str | None:
        """One whose results were wrong counts only if none was right."""
        ran = [name for name in self.peers if entries.get(name, {}).get(self.measure) is not None]
        return min(
            ran, key=lambda x: (bool(entries[x]["problem"]), entries[x][self.measure]), default=None
        )

    def ratio(self, entries: Entries) -> float | None:
        """A wrong result of ours earns none."""
        peer, ours = self.best_peer(entries), entries.get(self.ours, {})
        if peer is None or not ours.get(self.measure) or ours["problem"]:
            return None
        return float(entries[peer][self.measure] / ours[self.measure])


def against(*peers: str) -> list[Comparison]:
    return [Comparison(peer, "ours", (peer,)) for peer in peers]


def union(heats: Sequence[Entries]) -> Entries:
    return {name: entry for entries in heats for name, entry in entries.items()}


class Suite(NamedTuple):
    title: str
    cases: Sequence[Case]
    comparisons: Sequence[Comparison] = ()
    # Whether a mean may leave out the rows that we refuse or that no peer runs.
    partial_means: bool = False
    # Makes one row from the entries of the cases that have one name.
    merge: Callable[[Sequence[Entries]], Entries] = union


# Each one's module and distribution. They join in where they are installed.
OPTIONAL_PEERS = {
    "flash-attention-4": ("flash_attn.cute", "flash-attn-4"),
    "flex-flash": ("flash_attn.cute", "flash-attn-4"),
    "nvimagecodec": ("nvidia.nvimgcodec", "nvidia-nvimgcodec-cu13"),
    "torchao": ("torchao", "torchao"),
    "torchrl": ("torchrl", "torchrl"),
    "torchvision": ("torchvision", "torchvision"),
}
