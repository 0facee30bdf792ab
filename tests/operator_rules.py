"""The checks of the rules that hold for every operator of the library."""

import concurrent.futures
import contextlib
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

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


def assert_same_after_fork(script):
    """`script` defines `run` and `wanted`. torch's own threaded operators would hang in `run`."""
    subprocess.run([sys.executable, "-c", script + _AFTER_FORK], check=True, timeout=120)


def assert_same_on_any_threads_and_after_fork(script):
    """`script` imports torch and defines `run`."""
    assert_same_after_fork(script + _ON_ANY_THREADS)


def in_many_threads(function, calls):
    """Each of `calls` beside its result."""
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(zip(calls, pool.map(function, calls), strict=True))


def compiled_once(function):
    """Compiles it whole with dynamic shapes. Any call but the first fails if it compiles again."""
    torch.compiler.reset()
    options = {"cpp.vec_isa_ok": True}  # Skips ten seconds of probing the C++ compiler.
    compiled = torch.compile(function, fullgraph=True, dynamic=True, options=options)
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


def fill(targets, sources):
    """Copies the tensors of one nest of lists and dicts into those of another."""
    with torch.no_grad():
        for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
            if torch.is_tensor(target):
                target.copy_(source)


@contextlib.contextmanager
def without_waiting():
    """Holds the current stream up, and fails if the host waits for it. Yields the delay's end.

    Run the code once beforehand, since compiling and growing a stream's pool of memory may wait.
    """
    torch.cuda._sleep(DELAY_CYCLES)
    delay_is_over = torch.cuda.current_stream().record_event()
    yield delay_is_over
    assert not delay_is_over.query()


def on_a_busy_side_stream(run, stale, arguments):
    """`run(stale)`, queued without waiting behind a delay and a copy of `arguments` into `stale`.

    A kernel on any other stream would run during the delay, and read the stale values.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(stale)
        with without_waiting():
            fill(stale, arguments)
            results = run(stale)
    torch.cuda.synchronize()
    return results


def replays(run, arguments, later_arguments):
    """Captures `run(arguments)`. Yields each of `later_arguments` with a replay's results on it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(arguments)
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
