import json
import math
import subprocess
from unittest import mock

import pytest

from torchkeel.bench.worker import OUT_OF_TIME
from torchkeel.cli import main
from torchkeel.cli.bench import everything, tables
from torchkeel.cli.bench.everything import Part

SMALL_SPARSE = "bench sparse --device {device} --shape 64x128 --suite linear --repeats 1"


def in_this_process(command, **options):
    try:
        return main(command[3:])
    except Exception:
        return 1


@pytest.fixture
def run_parts(torchkeel, monkeypatch, tmp_path, same_process):
    """The parts run in this process, unless `call` takes the place of `subprocess.call`."""

    def run(commands, *options, call=in_this_process):
        monkeypatch.setattr(subprocess, "call", call)
        parts = {name: Part(command) for name, command in commands.items()}
        monkeypatch.setattr(everything, "PARTS", parts)
        outcome = torchkeel("bench", "--device", "cpu", "--output", tmp_path / "all.json", *options)
        return outcome, json.loads((tmp_path / "all.json").read_text())["parts"]

    return run


def test_failed_part_is_recorded_and_the_rest_go_on(run_parts):
    commands = {"bad": "bench rnn --device {device} --graphs", "sparse": SMALL_SPARSE}
    outcome, parts = run_parts(commands, "--no-peers", "--without", "torchao", "--time-limit", 500)
    assert outcome.status == 1
    assert "`torchkeel bench rnn` ended with status 2" in outcome.out
    assert (parts["bad"]["report"], parts["sparse"]["problem"]) == (None, None)
    assert parts["sparse"]["report"]["settings"]["peers"] is False
    assert "64x128, 1" in outcome.out


def test_part_runs_in_a_process_of_its_own(run_parts):
    outcome, parts = run_parts({"sparse": SMALL_SPARSE}, "--json", call=subprocess.call)
    assert json.loads(outcome.out)["parts"] == parts
    assert (parts["sparse"]["problem"], [*parts["sparse"]["report"]["groups"]]) == (
        None,
        ["one_token"],
    )


def test_part_that_overruns_is_stopped(run_parts):
    def overrun(command, timeout, **options):
        raise subprocess.TimeoutExpired(command, timeout)

    outcome, parts = run_parts({"sparse": SMALL_SPARSE}, "--time-limit", 500, call=overrun)
    assert (outcome.status, parts["sparse"]["problem"]) == (1, OUT_OF_TIME)


def test_interrupted_run_keeps_the_finished_parts(run_parts):
    call = mock.Mock(side_effect=[0, KeyboardInterrupt])
    outcome, parts = run_parts({"first": SMALL_SPARSE, "second": SMALL_SPARSE}, call=call)
    assert outcome.status == 130
    assert [part["problem"] for part in parts.values()] == [None, "not run"]


def test_report_survives_a_fault_in_printing_its_tables(run_parts, monkeypatch):
    monkeypatch.setattr(tables, "render", lambda *arguments: 1 / 0)
    outcome, parts = run_parts({"sparse": SMALL_SPARSE})
    assert outcome.status == 1
    assert parts["sparse"]["report"]["groups"]


@pytest.mark.usefixtures("same_process")
def test_part_whose_library_is_missing_is_left_out(torchkeel, monkeypatch):
    parts = {"sparse": Part(SMALL_SPARSE), "other": Part(SMALL_SPARSE, module="no_such_module")}
    monkeypatch.setattr(everything, "PARTS", parts)
    monkeypatch.setattr(subprocess, "call", mock.Mock(return_value=0))
    _, out, _ = torchkeel("bench", "--device", "cpu", "--json")
    assert list(json.loads(out)["parts"]) == ["sparse"]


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
