"""Groups of processes that start once, and run the body of each test on every rank."""

import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

PATIENCE = 120  # Seconds. A rank that waits this long has hung.
# They take seconds to import, so one process does it and the ranks are forked from it.
PRELOADED = [f"torch.distributed.{name}" for name in ("fsdp", "checkpoint", "tensor.parallel")]
PRELOADED += ["torch._inductor.lowering", "pytest", "torchkeel.distributed", "torchkeel.rnn"]


class Group:
    def __init__(self, size, backend="gloo", start_method="forkserver"):
        self.size, self.backend, self.start_method = size, backend, start_method
        self.processes, self.pipes, self.folder = [], [], None

    def start(self):
        context = multiprocessing.get_context(self.start_method)
        if self.start_method == "forkserver":
            multiprocessing.set_forkserver_preload(PRELOADED)
            # torch reaches for any GPU that it can see, and a forked process cannot start one.
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
                forkserver.ensure_running()
        self.folder = tempfile.TemporaryDirectory(prefix="torchkeel-ranks-")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, self.backend, f"file://{self.folder.name}/store", rank, self.size
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.folder is not None:
            self.folder.cleanup()
        self.processes, self.pipes, self.folder = [], [], None

    def run(self, test, arguments):
        if not self.processes:
            self.start()
        try:
            for pipe in self.pipes:
                pipe.send((test.__module__, test.__name__, arguments))
            waiting = set(self.pipes)
            while waiting:
                ready = wait(waiting, PATIENCE)
                assert ready, f"ranks {sorted(map(self.pipes.index, waiting))} hang"
                for pipe in ready:
                    waiting.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(f"on rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)
        except BaseException:
            self.stop()  # The others may be inside a collective.
            raise


def on_every_rank(test):
    """Runs `test` in the processes of its fixture `ranks`, which it sees as their number."""

    @functools.wraps(test)
    def dispatch(ranks, **arguments):
        ranks.run(test, arguments)

    return dispatch


def serve(pipe, backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(backend, store, timedelta(seconds=PATIENCE), size, rank)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            test = getattr(sys.modules.get(module) or importlib.import_module(module), name)
            test.__wrapped__(ranks=size, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def summed(tensor, group=None):
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    return total


def from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected):
    """Both sides are float32 sums of the same terms, in different orders."""
    finite = expected.nan_to_num(0, 0, 0)
    scale = max(finite.abs().max().item(), 1e-6) if expected.numel() else 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * scale)


FOUR = pytest.param(4, marks=pytest.mark.any_torch)
with_two_and_four = pytest.mark.parametrize("ranks", [2, FOUR], indirect=True)
with_two = pytest.mark.parametrize("ranks", [2], indirect=True)
with_four = pytest.mark.parametrize("ranks", [FOUR], indirect=True)
