import json
import math
import os
import time
from pathlib import Path

import pytest

from torchkeel.bench.worker import OUT_OF_TIME, Crew, Worker, deal
from torchkeel.cli.bench import everything, sparse
from torchkeel.cli.bench.everything import Part

SMALL_SPARSE = "bench sparse --device {device} --shape 64x128 --suite linear --repeats 1"


@pytest.fixture
def run_parts(torchkeel, monkeypatch, tmp_path, same_process):
    def run(commands, *options):
        parts = {name: Part(command) for name, command in commands.items()}
        monkeypatch.setattr(everything, "PARTS", parts)
        outcome = torchkeel("bench", "--device", "cpu", "--output", tmp_path / "all.json", *options)
        return outcome, json.loads((tmp_path / "all.json").read_text())["parts"]

    return run


def test_failed_part_is_recorded_and_the_rest_go_on(run_parts):
    commands = {"bad": "bench rnn --device {device} --graphs", "sparse": SMALL_SPARSE}
    outcome, parts = run_parts(commands, "--no-peers", "--time-limit", 500)
    assert outcome.status == 1
    assert "FAILED bad: `torchkeel bench rnn` ended with status 2" in outcome.out
    assert (parts["bad"]["report"], parts["sparse"]["problem"]) == (None, None)
    assert parts["sparse"]["report"]["settings"]["peers"] is False
    assert "64x128, 1" in outcome.out


def test_interrupted_run_keeps_the_finished_parts(run_parts, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    commands = iter([everything._run_command, interrupt])
    monkeypatch.setattr(everything, "_run_command", lambda command: next(commands)(command))
    outcome, parts = run_parts({"first": SMALL_SPARSE, "second": SMALL_SPARSE})
    assert outcome.status == 130
    assert [part["problem"] for part in parts.values()] == [None, "not run"]


def test_report_survives_a_fault_in_printing_its_tables(run_parts, monkeypatch):
    monkeypatch.setattr(sparse, "render", lambda report, console: 1 / 0)
    outcome, parts = run_parts({"sparse": SMALL_SPARSE})
    assert outcome.status == 1
    assert parts["sparse"]["report"]["groups"]


def test_part_with_no_time_left_is_not_started(run_parts):
    _, parts = run_parts({"sparse": SMALL_SPARSE}, "--time-limit", 1)
    assert parts["sparse"]["problem"] == OUT_OF_TIME


@pytest.mark.parametrize(("left", "allowed"), [(300, 230), (60, 20), (math.inf, math.inf)])
def test_part_leaves_time_for_the_later_ones(left, allowed):
    assert everything.allowance(left, ["rnn", "jpeg"]) == allowed


@pytest.mark.usefixtures("same_process")
def test_option_before_the_family_counts(torchkeel):
    _, out, _ = torchkeel("bench", "--json", *SMALL_SPARSE.format(device="cpu").split()[1:])
    assert json.loads(out)["settings"]["repeats"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device cpu --part topology", "--part topology needs a GPU"),
        ("--pictures . jpeg", "--part and --pictures do not go with `bench jpeg`"),
        ("--pictures no/such", "there is no folder no/such"),
    ],
)
def test_wrong_parts_are_explained(torchkeel, arguments, message):
    status, _, err = torchkeel("bench", *arguments.split())
    assert status == 2
    assert message in err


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
