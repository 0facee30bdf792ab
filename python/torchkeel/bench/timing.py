"""Times contenders in turns, on either device."""

import functools
import itertools
import statistics
import time
from typing import Any

import torch

from torchkeel.bench.case import Call, Clock, Json, Run

WARM_UP_ROUNDS = 2
_capture_stream = functools.cache(torch.cuda.Stream)


class Heat:
    """Contenders that take turns. A GPU slows as it heats, so they swap places in each round."""

    def __init__(self, device: str, clock: Clock) -> None:
        self._device, self._clock = device, clock
        self._now = _record_event if device == "cuda" and clock != Clock.HOST else _WallClock
        self._runs: dict[str, tuple[Run, Call | None]] = {}  # A graph keeps no tensors alive.
        # The graphs run one at a time and nobody reads their outputs, so they can share memory.
        replays = device == "cuda" and clock == Clock.GRAPH
        self._pool = torch.cuda.graph_pool_handle() if replays else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Failed ones too, or the pool would close.

    def enter(self, name: str, run: Run) -> None:
        self._runs[name] = run, self._capture(run) if self._pool else None

    def times(self, repeats: int) -> dict[str, Json]:
        """The median times of one call of each contender."""
        turns: dict[str, list[list[Any]]] = {name: [] for name in self._runs}
        order = list(self._runs)
        for _ in range(WARM_UP_ROUNDS + repeats):
            for name in order:
                turns[name].append(self._turn(*self._runs[name]))
            order.reverse()
        synchronize(self._device)
        return {
            name: _medians(turns[name][WARM_UP_ROUNDS:], len(run.calls))
            for name, (run, _) in self._runs.items()
        }

    def _turn(self, run: Run, replay: Call | None) -> list[Any]:
        """The moments at which its phases start and end. Freeing its result is part of none."""
        *earlier, last = [replay] if replay else run.calls
        with run.context():
            if self._clock in (Clock.IDLE, Clock.HOST):
                synchronize(self._device)
            marks = [self._now()]
            for call in earlier:
                call()
            result = last()
            marks.append(self._now())
            if run.backward:
                result = run.backward(result)
                marks.append(self._now())
        return marks

    def _capture(self, run: Run) -> Call:
        # Not `torch.cuda.graph`, which empties the allocator's cache for each graph.
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        torch.cuda.synchronize()
        with run.context(), torch.cuda.stream(_capture_stream()):
            run.calls[0]()  # Libraries allocate a workspace on their first use of a stream.
            torch.cuda.synchronize()
            graph.capture_begin(self._pool)
            try:
                for call in run.calls:
                    call()
            finally:
                graph.capture_end()
        return graph.replay


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _medians(turns: list[list[Any]], calls: int) -> Json:
    spans = ([start.elapsed_time(end) for start, end in itertools.pairwise(x)] for x in turns)
    phases = [statistics.median(phase) / calls for phase in zip(*spans, strict=True)]
    apart = {"forward_ms": phases[0], "backward_ms": phases[1]} if len(phases) > 1 else {}
    return {"milliseconds": sum(phases), "microseconds": sum(phases) * 1e3, **apart}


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
