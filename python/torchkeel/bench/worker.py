"""Child processes that run functions on request, and that may crash or hang without harm."""

import collections
import contextlib
import math
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")
_Case = TypeVar("_Case")

OUT_OF_TIME = "the time limit was reached"


class WorkerError(RuntimeError):
    """The function raised an exception, killed its process or ran out of time."""


class Worker:
    """After a failure the next call gets a new process, since CUDA errors are sticky.

    Each call has `timeout` seconds, and none goes on past `deadline`, a `time.monotonic()`.
    """

    def __init__(
        self, timeout: float, environment: Mapping[str, str], deadline: float = math.inf
    ) -> None:
        self.timeout = timeout
        self._deadline = deadline
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONSAFEPATH": "1",
            **environment,
        }
        self._start()

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        self._due = min(time.monotonic() + self.timeout, self._deadline)
        if time.monotonic() >= self._deadline:
            self.close()
            return
        if self._connection.closed:
            self._start()
        with contextlib.suppress(ConnectionError):  # `result` reports a dead process.
            self._connection.send((function, arguments))

    def result(self) -> Any:
        """Waits for the function that was last submitted."""
        try:
            if not self._connection.closed and self._connection.poll(self._seconds_left()):
                result, problem = self._connection.recv()
                if problem is None:
                    return result
            elif self._due == self._deadline:
                problem = OUT_OF_TIME
            else:
                problem = f"no result after {self.timeout:g} s"
        except (EOFError, ConnectionError):
            problem = f"the process died with status {self._process.wait()}"
        self.close()
        raise WorkerError(problem)

    def result_or(self, on_failure: Callable[[str], _Result]) -> _Result:
        try:
            return cast(_Result, self.result())
        except WorkerError as error:
            return on_failure(str(error))

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        self.submit(function, *arguments)
        return cast(_Result, self.result())

    def call_or(
        self, on_failure: Callable[[str], _Result], function: Callable[..., _Result], *rest: object
    ) -> _Result:
        self.submit(function, *rest)
        return self.result_or(on_failure)

    def kill(self) -> None:
        """Does not wait, so many workers can give up their GPU contexts at once."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.communicate()
        self._connection.close()

    @staticmethod
    def first_finished(workers: Collection["Worker"]) -> "Worker":
        """One of these whose `result` will not wait."""
        soonest = min(workers, key=Worker._seconds_left)
        if seconds := soonest._seconds_left():
            owners: dict[object, Worker] = {worker._connection: worker for worker in workers}
            if ready := wait([worker._connection for worker in workers], seconds):
                return owners[ready[0]]
        return soonest

    def _seconds_left(self) -> float:
        return max(0, self._due - time.monotonic())

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # It closes when the parent ends, however that happens.
                stdout=subprocess.DEVNULL,  # The parent's may be JSON.
            )


class Crew(contextlib.AbstractContextManager["Crew"]):
    """The workers of one benchmark, their time limits, and where its progress goes."""

    def __init__(
        self, timeout: float, log: Callable[[str], None], time_limit: float | None = None
    ) -> None:
        self.log = log
        self._timeout = timeout
        self.deadline = time.monotonic() + (time_limit or math.inf)
        self._workers: list[Worker] = []

    def hire(self, environment: Mapping[str, str] | None = None) -> Worker:
        self._workers.append(Worker(self._timeout, environment or {}, self.deadline))
        return self._workers[-1]

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.close()


def deal(
    workers: Iterable[Worker],
    function: Callable[..., object],
    cases: Iterable[_Case],
    *arguments: object,
) -> Iterator[tuple[_Case, Worker]]:
    """Calls `function(case, *arguments)` for each case, in the first worker that is free.

    Yields each case as it finishes, with its worker, from which the caller must take the result.
    """
    idle, waiting = collections.deque(workers), collections.deque(cases)
    busy: dict[Worker, _Case] = {}
    while waiting or busy:
        while idle and waiting:
            worker = idle.popleft()
            busy[worker] = waiting.popleft()
            worker.submit(function, busy[worker], *arguments)
        worker = Worker.first_finished(busy)
        yield busy.pop(worker), worker
        idle.append(worker)


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    try:
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((function(*arguments), None))
            except Exception as error:
                connection.send((None, describe(error)))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return


def _end_with_parent() -> None:
    """An orphan in the middle of a case would spoil the times of whatever runs next."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:1000]}"
