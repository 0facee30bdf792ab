"""Times rivals in turns, on either device."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

WARM_UP_ROUNDS = 2

Mark = Callable[[], None]  # Ends a phase of a turn and starts the next.
Call = Callable[[], object]
_Key = TypeVar("_Key")


def take_turns(
    sides: Mapping[_Key, Callable[[Mark], object]], repeats: int, device: str
) -> dict[_Key, list[float]]:
    """Median milliseconds of each phase of each side's turn.

    A GPU slows as it heats, so the sides alternate, and swap places in each round.
    """
    now: Callable[[], Any] = _record_event if device == "cuda" else _WallClock

    def marks_of(turn: Callable[[Mark], object]) -> list[Any]:
        marks = [now()]
        result = turn(lambda: marks.append(now()))
        marks.append(now())
        del result  # Freeing it is not part of the turn.
        return marks

    rounds: dict[_Key, list[list[Any]]] = {side: [] for side in sides}
    order = list(sides)
    for _ in range(WARM_UP_ROUNDS + repeats):
        for side in order:
            rounds[side].append(marks_of(sides[side]))
        order.reverse()
    synchronize(device)

    def medians(turns: list[list[Any]]) -> list[float]:
        return [
            statistics.median(float(marks[i].elapsed_time(marks[i + 1])) for marks in turns)
            for i in range(len(turns[0]) - 1)
        ]

    return {side: medians(turns[WARM_UP_ROUNDS:]) for side, turns in rounds.items()}


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def require_working_device(culprit: str, device: str) -> None:
    """A kernel's fault is sticky, and must not be blamed on the next contender."""
    try:
        synchronize(device)
    except RuntimeError as error:
        raise RuntimeError(f"{culprit} faulted: {error}") from None


class Heat:
    """A contest of calls so short that, on a GPU, only CUDA graphs keep Python out of the time."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._runs: dict[str, tuple[Call, int]] = {}
        # The graphs run one at a time and nobody reads their outputs, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle() if device == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Failed ones too, or the pool would close.

    def enter(self, side: str, calls: Sequence[Call]) -> None:
        """A turn of this side makes all of `calls`. The caller keeps their tensors alive."""

        def run() -> None:
            for call in calls:
                call()

        self._runs[side] = (self._capture(run, calls[0]) if self._pool else run), len(calls)

    def microseconds(self, repeats: int) -> dict[str, float]:
        """The median time of one call of each side."""
        turns = {side: lambda _, run=run: run() for side, (run, _) in self._runs.items()}
        times = take_turns(turns, repeats, self._device)
        return {side: times[side][0] * 1e3 / count for side, (_, count) in self._runs.items()}

    def _capture(self, run: Call, warm_up: Call) -> Call:
        # Not `torch.cuda.graph`, which empties the allocator's cache for each graph.
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            warm_up()  # Libraries allocate a workspace on their first use of a stream.
            torch.cuda.synchronize()
            graph.capture_begin(self._pool)
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


class _WallClock:
    """The present moment, with the interface of a CUDA event."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_WallClock") -> float:
        return (end.seconds - self.seconds) * 1e3
