"""The order of work in a benchmark.

Compiling and checking take longer than timing. So workers prepare their cases all at once, and then
each in turn has the machine to itself. A case that faults or hangs loses only itself.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torchkeel.bench import report
from torchkeel.bench.worker import Crew, Worker, deal

_Case = TypeVar("_Case")
_Entry = TypeVar("_Entry")


class Contest(Generic[_Case, _Entry]):
    """Calls functions of a case and `settings`, which return an entry for each contender.

    `failed` gives the entries of a case whose worker failed, and `show` an entry's time as text.
    """

    def __init__(
        self,
        crew: Crew,
        pool: Sequence[Worker],
        settings: object,
        failed: Callable[[_Case, str], dict[str, _Entry]],
        show: Callable[[_Entry], str],
    ) -> None:
        self._log, self._pool, self._settings = crew.log, pool, settings
        self._failed, self._show = failed, show
        self._owners: dict[_Case, Worker] = {}
        self._lost: dict[_Case, dict[str, _Entry]] = {}

    def prepare(
        self,
        function: Callable[[_Case, Any], dict[str, _Entry] | None],
        cases: Sequence[_Case],
        *,
        own_workers: Mapping[_Case, Worker] | None = None,
        second_chance: bool = False,
    ) -> dict[_Case, dict[str, _Entry] | None]:
        """Each case's entries so far. It runs in the first free worker, unless it has its own.

        A case in which every contender fails is not raced, unless there is a `second_chance`.
        """
        own_workers = own_workers or {}
        for case, worker in own_workers.items():
            worker.submit(function, case, self._settings)
        others = [case for case in cases if case not in own_workers]
        dealt = deal(self._pool, function, others, self._settings)
        prepared: dict[_Case, dict[str, _Entry] | None] = {}
        for case, worker in itertools.chain(dealt, own_workers.items()):
            self._owners[case] = worker
            entries = prepared[case] = worker.result_or(functools.partial(self._failed, case))
            if entries and report.all_failed(entries) and not second_chance:
                self._lost[case] = entries
            if len(prepared) % max(1, len(self._pool)) == 0 or len(prepared) == len(cases):
                self._log(f"Prepared {len(prepared)} of {len(cases)} cases")
        return prepared

    def race(
        self, function: Callable[..., dict[str, _Entry]], case: _Case, *rest: object
    ) -> dict[str, _Entry]:
        """In the worker that has prepared the case, or else in the pool's first."""
        worker = self._owners.get(case) or self._pool[0]
        entries = self._lost.get(case) or worker.call_or(
            functools.partial(self._failed, case), function, case, self._settings, *rest
        )
        self._log(f"{case}: {report.brief(entries, self._show)}")
        return entries
