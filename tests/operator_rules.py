"""The checks of the rules that hold for every operator of the library."""

import concurrent.futures
import contextlib

import pytest
import torch
from nests import fill
from processes import run_python
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

DELAY_CYCLES = 1_000_000_000

_ON_ANY_THREADS = """
torch.set_num_threads(1)
wanted = run()
torch.set_num_threads(3)
assert run() == wanted
"""
_AFTER_FORK = """
import os, signal
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if run() == wanted else 1)
assert os.wait()[1] == 0
"""


def assert_same_after_fork(script, **variables):
    """`script` defines `run` and `wanted`. torch's own threaded operators would hang in `run`."""
    run_python("-c", script + _AFTER_FORK, timeout=120, **variables)


def assert_same_on_any_threads_and_after_fork(script):
    """`script` imports torch and defines `run`."""
    assert_same_after_fork(script + _ON_ANY_THREADS)


def in_many_threads(function, calls):
    """Each of `calls` beside its result."""
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(zip(calls, pool.map(function, calls), strict=True))


def assert_repeats_exactly(first, run, repeats):
    """Each tensor of the dict `first` is what `run()` gives under its key, every time."""
    # Gathered on the device, since each wait for a GPU is slow while other workers share it.
    differing = 0
    for _ in range(repeats):
        again = run()
        differing += torch.stack([(again[key] != x).any() for key, x in first.items()]).long()
    counts = dict(zip(first, differing.tolist(), strict=True))
    assert not any(counts.values()), f"of {repeats} repeats, so many differ: {counts}"


class OperatorSpy(TorchDispatchMode):
    """Lists `describe(operator, arguments, results)` for each call of one of our operators."""

    def __init__(self, describe):
        super().__init__()
        self.describe, self.seen = describe, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        if operator.namespace == "torchkeel" and args:
            self.seen.append(self.describe(operator, args, results))
        return results


def compiled_whole(function, backend="aot_eager", **options):
    """As one graph, with nothing left from other tests."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def compiled_once(function, backend="inductor", dynamic=True):
    """Compiles it whole. Any call but the first fails if it compiles again."""
    # Skips ten seconds of probing the C++ compiler.
    options = {"cpp.vec_isa_ok": True} if backend == "inductor" else None
    compiled = compiled_whole(function, backend, dynamic=dynamic, options=options)
    stances = iter(["default"])

    def call(*arguments, **keywords):
        with torch.compiler.set_stance(next(stances, "fail_on_recompile")):
            return compiled(*arguments, **keywords)

    return call


def assert_refuses_transforms(op, function, tensor):
    with pytest.raises(NotImplementedError, match=rf"{op}: torch\.func transforms"):
        torch.vmap(function)(tensor[None])
    assert_refuses_tangents(op, function, tensor)


def assert_refuses_tangents(op, function, tensor):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"{op}: forward-mode"):
        function(forward_ad.make_dual(tensor, tensor.clone()))


@contextlib.contextmanager
def without_waiting():
    """Holds the current stream up, and fails if the host waits for it. Yields the delay's end.

    Run the code once beforehand, since compiling and growing a stream's pool of memory may wait.
    """
    torch.cuda._sleep(DELAY_CYCLES)
    delay_is_over = torch.cuda.current_stream().record_event()
    yield delay_is_over
    assert not delay_is_over.query()


@contextlib.contextmanager
def side_stream():
    """Makes a new stream current, and yields it. The GPU is idle before and after."""
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        yield stream
    torch.cuda.synchronize()


def on_a_busy_side_stream(run, stale, arguments):
    """`run(stale)`, queued without waiting behind a delay and a copy of `arguments` into `stale`.

    A kernel on any other stream would run during the delay, and read the stale values.
    """
    with side_stream():
        run(stale)
        with without_waiting():
            fill(stale, arguments)
            results = run(stale)
    return results


def captured(run, stream=None):
    """A CUDA graph of `run()`, and the results that each replay writes again."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = run()
    return graph, results


def captured_after_warm_up(run):
    """Runs it once before, on the capture's own stream, as autograd needs."""
    with side_stream() as stream:
        run()
    return captured(run, stream)


def replays(run, arguments, later_arguments):
    """Captures `run(arguments)`. Yields each of `later_arguments` with a replay's results on it."""
    graph, results = captured(lambda: run(arguments))
    for later in later_arguments:
        fill(arguments, later)
        graph.replay()
        yield later, results


@contextlib.contextmanager
def torch_must_not_synchronise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
