"""The order of work in every benchmark.

Compiling takes longer than timing. So workers prepare all the cases at once, and then each in turn
has the machine to itself. A case that faults or hangs loses only itself.
"""

import contextlib
import importlib.util
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import ClassVar

import torch

from torchkeel.bench import race
from torchkeel.bench.case import OPTIONAL_PEERS, Case, Contender, Entries, Json, Suite
from torchkeel.bench.options import option
from torchkeel.bench.report import Result
from torchkeel.bench.worker import DIED, HUNG, Worker, WorkerError
from torchkeel.env._host import cores

MAX_WORKERS = 16  # Each takes some gigabytes of host memory.
# A contender that meets this beside other cases gets a second chance alone.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")


@dataclass
class Harness(contextlib.AbstractContextManager["Harness"]):
    """The workers of one benchmark, and what they have measured."""

    device: str
    log: Callable[[str], None]
    no_peers: bool = option("check and time only torchkeel", False)
    without: tuple[str, ...] = option("leave out these installed peers", (), kind=OPTIONAL_PEERS)
    timeout: float = option("seconds after which to give up on a case", 300)
    time_limit: float = option("seconds after which to stop, and report what is measured")
    began: float = field(default_factory=time.monotonic)
    results: dict[str, Result] = field(default_factory=dict)
    probes: dict[str, Json] = field(default_factory=dict)
    pool: list[Worker] = field(default_factory=list)  # `measure` adds as many as it needs.
    _hired: list[Worker] = field(default_factory=list)

    @property
    def deadline(self) -> float:
        return self.began + (self.time_limit or math.inf)

    def measure(self, suites: Mapping[str, Suite], repeats: int, workers: int = 1) -> None:
        members = [(name, case) for name, suite in suites.items() for case in suite.cases]
        cases = [case._replace(peers=[*filter(self.admits, case.peers)]) for _, case in members]
        prepared = self._prepare(cases, workers)
        heats: dict[str, dict[str, list[Entries]]] = {name: {} for name in suites}
        for index, (name, case) in enumerate(members):
            entries = self._race(cases[index], repeats, *prepared[index])
            heats[name].setdefault(case.name, []).append(entries)
            self.log(f"{name}/{case.name}: {', '.join(map(_brief, entries, entries.values()))}")
        for name, suite in suites.items():
            self.results[name] = Result(suite, {k: suite.merge(x) for k, x in heats[name].items()})

    def probe(self, name: str, worker: Worker, function: Callable[[], Json]) -> None:
        """A measurement that is not a contest."""
        try:
            found = worker.call(function)
            self.probes[name] = {**found, "remark": ", ".join(f"{k} {x}" for k, x in found.items())}
        except WorkerError as error:
            self.probes[name] = {"problem": str(error)}
        self.log(f"{name}: {self.probes[name].get('problem', 'done')}")

    def admits(self, peer: Contender) -> bool:
        wanted = not self.no_peers and peer.needs not in self.without
        return wanted and (peer.needs is None or is_installed(peer.needs))

    def workers_that_fit(self, gpu_bytes_each: int) -> int:
        fitting = torch.cuda.mem_get_info()[0] // gpu_bytes_each if self.device == "cuda" else 1
        return max(1, min(fitting, cores(), MAX_WORKERS))

    def hire(self, environment: Mapping[str, str] | None = None) -> Worker:
        self._hired.append(Worker(self.timeout, environment or {}, self.deadline))
        return self._hired[-1]

    def __exit__(self, *error: object) -> None:
        for worker in self._hired:  # All at once, since giving up a GPU context is slow.
            worker.deadline = time.monotonic()
            worker.process.kill()
        for worker in self._hired:
            worker.close()

    def _prepare(self, cases: Sequence[Case], workers: int) -> dict[int, tuple[Worker, Entries]]:
        """By a case's place: the worker that has its kernels, and its entries so far."""
        own = {i: self.hire(case.environment) for i, case in enumerate(cases) if case.environment}
        while len(self.pool) < min(workers, len(cases) - len(own)):
            self.pool.append(self.hire())
        if len(self.pool) + len(own) <= 1:
            return {i: (own.get(i) or self.pool[0], {}) for i in range(len(cases))}

        def prepare(worker: Worker, places: Iterable[int]) -> None:
            for i in places:
                try:
                    entries = worker.call(race.prepare, cases[i], self.device)
                except WorkerError as error:
                    entries = _casualties(cases[i], {}, str(error))
                final = {k: x for k, x in entries.items() if not _OUT_OF_MEMORY.search(str(x))}
                prepared[i] = worker, final
                if len(prepared) % len(jobs) == 0 or len(prepared) == len(cases):
                    self.log(f"Prepared {len(prepared)} of {len(cases)} cases")

        prepared: dict[int, tuple[Worker, Entries]] = {}
        seconds = {i: sum(x.compile_seconds for x in case.peers) for i, case in enumerate(cases)}
        queue = iter(sorted(seconds.keys() - own, key=lambda i: -seconds[i]))  # The pool shares it.
        jobs = [*((own[i], [i]) for i in own), *((worker, queue) for worker in self.pool)]
        with ThreadPool(len(jobs)) as threads:
            threads.starmap(prepare, jobs)
        return prepared

    def _race(self, case: Case, repeats: int, worker: Worker, entries: Entries) -> Entries:
        while race.remaining(case, entries):
            try:
                entries = worker.call(race.race, case, self.device, repeats, entries)
                break
            except WorkerError as error:
                entries = entries | _casualties(case, entries, str(error))
        return {contender.name: entries[contender.name] for contender in case.contenders}


@dataclass(frozen=True)
class Family:
    """The settings of one benchmark. A subclass adds its options, and its docstring is its help."""

    HEADING: ClassVar[str]  # A format for the report and its settings.
    device: str
    peers: bool = True

    def measure(self, harness: Harness) -> Json:
        """Gives the family's own part of the report."""
        raise NotImplementedError


def is_installed(peer: str) -> bool:
    try:
        return importlib.util.find_spec(OPTIONAL_PEERS[peer][0]) is not None
    except ImportError:  # Of the package that would hold it.
        return False


def _casualties(case: Case, entries: Entries, problem: str) -> Entries:
    """Who is out when a worker fails. After a peer's fault the others go on in a new process."""

    def is_to_blame(peer: Contender) -> bool:
        # A lost process names nobody, but an optional peer may crash or compile for too long.
        is_suspect = peer.needs is not None and problem.startswith((DIED, HUNG))
        return is_suspect or f": {peer.name} faulted" in problem

    left = race.remaining(case, entries)
    culprits = [peer for peer in case.peers if peer in left and is_to_blame(peer)]
    return {contender.name: race.entry(problem=problem) for contender in culprits or left}


def _brief(name: str, entry: Json) -> str:
    if entry["problem"] or entry["refused"]:
        return f"{name} {'failed' if entry['problem'] else 'refused'}"
    phases = ("forward_ms", "backward_ms") if "forward_ms" in entry else ("milliseconds",)
    return f"{name} {' + '.join(f'{entry[phase]:.4g}' for phase in phases)} ms"
