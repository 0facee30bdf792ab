"""A child process that runs functions on request, and that may crash or hang without harm."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import TypeVar, cast

import torch

_Result = TypeVar("_Result")

OUT_OF_TIME = "the time limit was reached"
DIED, HUNG = "the process died", "no result after"
# The workers fill the cores already, and share what FlashAttention-4 has compiled.
_DEFAULTS = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}


class WorkerError(RuntimeError):
    """The function raised an exception, killed its process or ran out of time."""


class Worker:
    """After a failure the next call gets a new process, since CUDA errors are sticky.

    Each call has `timeout` seconds, and none goes on past `deadline`, a `time.monotonic()`.
    """

    def __init__(self, timeout: float, environment: Mapping[str, str], deadline: float) -> None:
        self.timeout, self.deadline = timeout, deadline
        self._environment = environment_with(environment)
        self._start()

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        seconds = min(self.timeout, self.deadline - time.monotonic())
        problem = OUT_OF_TIME if seconds < self.timeout else f"{HUNG} {seconds:g} s"
        if seconds > 0:
            if self._connection.closed:
                self._start()
            try:
                self._connection.send((function, arguments))
                if self._connection.poll(seconds):
                    result, problem = self._connection.recv()
                    if problem is None:
                        return cast(_Result, result)
            except (EOFError, ConnectionError):
                problem = f"{DIED} with status {self.process.wait()}"
        self.close()
        raise WorkerError(problem)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._connection.close()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # It closes when the parent ends, however that happens.
                stdout=subprocess.DEVNULL,  # The parent's may be JSON.
            )


def environment_with(variables: Mapping[str, str]) -> dict[str, str]:
    """For a child process, which then imports the same packages as this one."""
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    return {**_DEFAULTS, **os.environ, **variables, **paths}


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            try:
                result = function(*arguments)
                torch.cuda.empty_cache()  # For the other workers.
                connection.send((result, None))
            except Exception as error:
                connection.send((None, describe(error)))


def _end_with_parent() -> None:
    """An orphan in the middle of a case would spoil the times of whatever runs next."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:1000]}"
