"""What all the benchmarks use: the clocks, the order of work, the ratios and the workers."""

import contextlib
import math
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from torchkeel.bench import bandwidth, harness, timing
from torchkeel.bench.case import Case, Clock, Comparison, Contender, Run, Suite
from torchkeel.bench.checks import share_beside_baseline
from torchkeel.bench.race import entry
from torchkeel.bench.report import Result
from torchkeel.bench.worker import OUT_OF_TIME, Worker, WorkerError
from torchkeel.cli.bench import tables
from torchkeel.testing.tolerance import Mismatch

RIVALRY = Comparison("time", "ours", ("first", "second"))


@pytest.fixture
def taking(monkeypatch):
    """Makes a call that moves a made-up clock on by so many milliseconds."""
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def call_of(milliseconds):
        def call(*result):
            clock[0] += milliseconds * 1e-3

        return call

    return call_of


def right(result):
    return {}


def contender(name, call=int, check=right, **options):
    return Contender(name, lambda inputs: Run([call], check), **options)


def failing(error):
    return mock.Mock(side_effect=error)


def suite_of(*cases, **options):
    return Suite("Made up", cases, [RIVALRY], **options)


def result_of(*rows, comparison=RIVALRY, **options):
    """A row has the time or the entry of ours, and then of each peer."""
    names = "ours", "first", "second"
    entries = [
        {
            k: x if isinstance(x, dict) else entry(milliseconds=x)
            for k, x in zip(names, row, strict=False)
        }
        for row in rows
    ]
    suite = suite_of(**options)._replace(comparisons=[comparison])
    return Result(suite, {f"row {index}": row for index, row in enumerate(entries)})


def test_time_is_that_of_one_call_and_a_backward_pass_has_its_own(taking):
    heat = timing.Heat("cpu", Clock.QUEUED)
    heat.enter("long", Run([taking(5)] * 7, right))
    heat.enter("trained", Run([taking(2)], right, backward=taking(3)))
    whole = {"milliseconds": 5, "microseconds": 5000}
    assert heat.times(repeats=2) == {
        "long": pytest.approx(whole),
        "trained": pytest.approx({**whole, "forward_ms": 2, "backward_ms": 3}),
    }


def test_a_turn_makes_a_call_for_each_lap(measured):
    call = mock.Mock()
    measured(suite_of(Case("case", int, [contender("ours", call)], laps=5)))
    assert call.call_count == 1 + 5 * (timing.WARM_UP_ROUNDS + 1)


def test_contenders_take_turns_and_swap_places():
    heat, calls = timing.Heat("cpu", Clock.QUEUED), []
    for name in "ab":
        heat.enter(name, Run([lambda name=name: calls.append(name)], right))
    heat.times(repeats=2)
    assert "".join(calls) == "abbaabba"


def test_bandwidth_is_a_share_of_the_faster_copys(measured, taking):
    def moving(name, size, milliseconds):
        run = bandwidth.moving(
            [torch.empty(size, dtype=torch.uint8)], [taking(milliseconds)], right
        )
        return Contender(name, lambda inputs: run)

    field = moving("job", 100, 4), moving("copy", 200, 8), moving("negate", 200, 2)
    result = measured(suite_of(Case("case", int, field), merge=bandwidth.beside_a_copy))
    rates = {k: (x["bytes_per_second"], x["share_of_copy"]) for k, x in result.rows["case"].items()}
    assert rates == {"job": pytest.approx((25e3, 0.25)), "copy": pytest.approx((1e5, 1))}


@pytest.mark.parametrize("workers", [1, 2])
def test_peer_that_fails_refuses_or_is_wrong_does_not_stop_the_others(measured, workers):
    peers = [
        contender("broken", failing(RuntimeError("no kernel")), refusal="too wide"),
        contender("narrow", failing(ValueError("too wide")), refusal="too wide"),
        contender("wrong", check=failing(Mismatch("by far"))),
    ]
    cases = [Case(name, int, [contender("ours")], peers, times_wrong=name == "a") for name in "ab"]
    rows = measured(suite_of(*cases), workers).rows
    assert [(x["problem"], x["refused"], bool(x["milliseconds"])) for x in rows["b"].values()] == [
        (None, None, True),
        ("RuntimeError: no kernel", None, False),
        (None, "ValueError: too wide", False),
        ("wrong: by far", None, False),
    ]
    assert rows["a"]["wrong"]["milliseconds"] > 0


@pytest.mark.parametrize(("culprit", "lost"), [("first", ["first"]), ("ours", ["ours", "first"])])
def test_peers_fault_loses_only_that_peer(measured, monkeypatch, culprit, lost):
    faults = []

    def synchronize(device):
        if faults:
            raise faults.pop()

    def call_of(name):
        return lambda: name == culprit and faults.append(RuntimeError("illegal address"))

    monkeypatch.setattr(timing, "synchronize", synchronize)
    ours, peer = (contender(name, call_of(name)) for name in ("ours", "first"))
    entries = measured(suite_of(Case("case", int, [ours], [peer]))).rows["case"]
    problems = {name: each["problem"] for name, each in entries.items() if each["problem"]}
    assert problems == dict.fromkeys(lost, f"RuntimeError: {culprit} faulted: illegal address")


@pytest.mark.parametrize("problem", ["no result after 300 s", "the process died with status -11"])
def test_a_lost_worker_is_blamed_on_the_optional_peers(problem):
    ours, usual = contender("ours", int), contender("first", int)
    optional = contender("second", int)._replace(needs="torchrl")
    with_it, without = (Case("case", int, [ours], x) for x in ([usual, optional], [usual]))
    assert [*harness._casualties(with_it, {}, problem)] == ["second"]
    assert [*harness._casualties(without, {}, problem)] == ["ours", "first"]


def test_only_a_lack_of_memory_beside_other_cases_earns_a_second_chance(measured):
    def failing_once(name, text):
        call = mock.Mock(side_effect=[RuntimeError(text), *range(10)])
        return Case(name, int, [contender("ours", call)])

    cases = failing_once("crowded", "CUDA out of memory"), failing_once("broken", "no kernel")
    problems = [x["ours"]["problem"] for x in measured(suite_of(*cases), 2).rows.values()]
    assert problems == [None, "RuntimeError: no kernel"]


@pytest.mark.parametrize(
    ("options", "joined"),
    [
        ({}, ["ours", "first"]),
        ({"without": ("torchao",)}, ["ours"]),
        ({"no_peers": True}, ["ours"]),
    ],
)
def test_optional_peer_joins_in_where_it_is_installed(measured, monkeypatch, options, joined):
    monkeypatch.setitem(harness.OPTIONAL_PEERS, "torchao", ("json", ""))
    monkeypatch.setitem(harness.OPTIONAL_PEERS, "torchrl", ("no_such.module", ""))
    peers = [contender("first", needs="torchao"), contender("second", needs="torchrl")]
    suite = suite_of(Case("case", int, [contender("ours")], peers))
    assert measured(suite, **options).contenders == joined


def test_baseline_of_nan_excuses_no_result():
    exact, ulp = torch.ones(2, dtype=torch.float64), torch.tensor(0.0)
    assert share_beside_baseline("x", exact + 0.25, exact, exact + 0.25, ulp) == 0.5
    with pytest.raises(ValueError, match="baseline of x is not finite"):
        share_beside_baseline("x", exact + 100, exact, exact * torch.nan, ulp)


def test_ratio_is_against_the_fastest_peer_that_ran_and_was_right():
    wrong, failed = entry(milliseconds=1, problem="wrong"), entry(problem="no kernel")
    rows = (2, 6, 4), (2, 6, failed), (2, 6, wrong), (2, wrong, failed), (wrong, 6), (2, failed)
    assert [*result_of(*rows).summary(RIVALRY)["ratios"].values()] == [2, 3, 3, 0.5, None, None]


@pytest.mark.parametrize(
    ("last", "partial_means", "mean"),
    [
        ((1, 4), False, 4),
        ((1, entry(problem="no kernel")), False, None),
        ((1, entry(problem="no kernel")), True, 4),
        ((entry(refused="too wide"), 1), True, 4),
        ((entry(problem="it crashed"), 1), True, None),
    ],
)
def test_mean_needs_every_row_unless_the_suite_allows_gaps(last, partial_means, mean):
    means = result_of((1, 2), (1, 8), last, partial_means=partial_means).means()
    assert means == {
        "geometric_mean": {"time": pytest.approx(mean)},
        "minimum": {"time": mean and 2},
    }


@pytest.mark.parametrize(
    ("ratios", "met"), [((1.1, 4), True), ((0.9, 9), False), ((1.5, 2), False)]
)
def test_target_needs_both_the_mean_and_each_ratio(ratios, met):
    comparison = RIVALRY._replace(target=2, least=1)
    result = result_of(*((1, ratio) for ratio in ratios), comparison=comparison)
    assert result.summary(comparison)["met"] is met


def test_tables_say_what_a_mean_covers_and_who_refused_or_failed(shown):
    bench = harness.Harness("cpu", print)
    rows = (1, 2), (1, 8, entry(problem="no kernel")), (entry(refused="too [wide]"), 1)
    bench.results["suite"] = result_of(*rows, partial_means=True)
    report = dict.fromkeys(["torchkeel", "torch", "hardware"], "")
    report["settings"] = {"repeats": 1}
    out = shown(lambda *rest: tables.render("", bench, *rest), report)
    assert "row 1 ours 1 first 8 second FAILED row 2 ours refused first 1" in " ".join(out.split())
    for text in "4.00x of 2", "REFUSED suite/row 2, ours: too [wide]", "FAILED suite/row 1, second":
        assert text in out


@pytest.mark.any_torch
def test_worker_goes_on_after_an_error_a_crash_and_a_hang():
    with contextlib.closing(Worker(60, {"GREETING": "hello"}, math.inf)) as worker:
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.call(int, "x")
        with pytest.raises(WorkerError, match="died with status 3"):
            worker.call(os._exit, 3)
        assert worker.call(os.getenv, "GREETING") == "hello"
        worker.timeout = 0.1
        with pytest.raises(WorkerError, match=r"no result after 0\.1 s"):
            worker.call(time.sleep, 60)


@pytest.mark.any_torch
def test_workers_end_at_the_time_limit_or_with_their_parent():
    with harness.Harness("cpu", print) as bench:
        stuck, orphan = bench.hire(), bench.hire()
        stuck.deadline = time.monotonic() + 0.2
        for _ in range(2):
            with pytest.raises(WorkerError, match=OUT_OF_TIME):
                stuck.call(time.sleep, 60)

        process = Path(f"/proc/{orphan.call(os.getpid)}")
        orphan.process.stdin.close()  # As the parent's death does.
        orphan.process.stdin = None
        with pytest.raises(WorkerError, match="died with status 1"):
            orphan.call(time.sleep, 60)
        assert not process.exists()
