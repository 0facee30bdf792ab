"""What all the benchmarks use: workers, the order of work, and the clocks."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from torchkeel.bench import timing
from torchkeel.bench.attention.race import Entry
from torchkeel.bench.bandwidth import Job, beside_a_copy
from torchkeel.bench.contest import Contest
from torchkeel.bench.worker import OUT_OF_TIME, Crew, Worker, WorkerError, deal


@pytest.fixture
def taking(monkeypatch):
    """Makes a call that moves a made-up clock on by so many microseconds."""
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def call_of(microseconds):
        def call():
            clock[0] += microseconds * 1e-6

        return call

    return call_of


def test_time_is_that_of_one_call_whatever_the_length_of_a_turn(taking):
    heat = timing.Heat("cpu")
    heat.enter("short", [taking(5)])
    heat.enter("long", [taking(5)] * 7)
    assert heat.microseconds(repeats=2) == pytest.approx({"short": 5, "long": 5})


def test_bandwidth_is_a_share_of_the_fastest_copys(taking):
    copies = {"slow": Job([taking(8)], 200), "fast": Job([taking(2)], 200)}
    rates = beside_a_copy({"job": Job([taking(4)] * 3, 100)}, copies, "cpu", repeats=1)
    assert rates == {
        "job": pytest.approx({"microseconds": 4, "bytes_per_second": 25e6, "share_of_copy": 0.25}),
        "copy": pytest.approx({"microseconds": 2, "bytes_per_second": 1e8, "share_of_copy": 1}),
    }


@pytest.mark.usefixtures("same_process")
@pytest.mark.parametrize("second_chance", [False, True])
def test_case_is_raced_by_the_worker_that_prepared_it_unless_that_failed(second_chance):
    def prepare(case, settings):
        if case == "broken":
            raise RuntimeError("no kernel")

    def race(case, settings):
        return {"ours": Entry(forward_ms=1)}

    crew, cases = Crew(1, print), ["apart", "broken", "sound"]
    first, second, own = (crew.hire() for _ in range(3))
    contest = Contest(crew, [first, second], None, lambda _, why: {"ours": Entry(problem=why)}, str)
    contest.prepare(prepare, cases, own_workers={"apart": own}, second_chance=second_chance)
    problems = [contest.race(race, case)["ours"].problem for case in cases]
    assert problems == [None, None if second_chance else "RuntimeError: no kernel", None]
    assert [worker.job for worker in (own, first, second)] == [
        (race, ("apart", None)),
        (race if second_chance else prepare, ("broken", None)),
        (race, ("sound", None)),
    ]


@pytest.mark.any_torch
def test_worker_goes_on_after_an_error_a_crash_and_a_hang():
    with contextlib.closing(Worker(60, {"GREETING": "hello"})) as worker:
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.call(int, "x")
        with pytest.raises(WorkerError, match="died with status 3"):
            worker.call(os._exit, 3)
        assert worker.call(os.getenv, "GREETING") == "hello"
        worker.timeout = 0.1
        with pytest.raises(WorkerError, match=r"no result after 0\.1 s"):
            worker.call(time.sleep, 60)


@pytest.mark.any_torch
def test_workers_share_the_cases_and_end_at_the_time_limit_or_with_their_parent():
    with Crew(100, print) as crew:
        stuck, free = crew.hire(), crew.hire()
        process = Path(f"/proc/{free.call(os.getpid)}")
        stuck.call(os.getpid)
        stuck._deadline = time.monotonic() + 2
        dealt = deal([stuck, free], time.sleep, [60, 0, 0.01])
        assert [(worker, worker.result_or(str)) for _, worker in dealt] == [
            (free, None),
            (free, None),
            (stuck, OUT_OF_TIME),
        ]
        assert stuck.call_or(str, os.getpid) == OUT_OF_TIME

        free.submit(time.sleep, 60)
        free._process.stdin.close()  # As the parent's death does.
        free._process.stdin = None
        assert Worker.first_finished([free]).result_or(str) == "the process died with status 1"
        assert not process.exists()
