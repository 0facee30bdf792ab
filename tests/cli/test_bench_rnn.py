import pytest
import torch

from torchkeel import rnn
from torchkeel.bench.rnn import driver, race
from torchkeel.bench.rnn.layers import Shape
from torchkeel.bench.rnn.race import Entry
from torchkeel.bench.rnn.workloads import ROWS, Case, Settings
from torchkeel.cli.bench.rnn import render

CASES = [Case("layers", Shape(cell, 20, 9, 8)) for cell in ("LSTM", "GRU")]


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(race, "CPU_THREADS", torch.get_num_threads())


@pytest.mark.any_torch
def test_one_run_gives_tables_and_json(tables_and_json, device, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # Other tests are using the cores.
    rows = ROWS if device == "cuda" else ("cpu", "step", "gae")
    options = ["--row", *rows, "--workload", "lstm:20x9x8", "--repeats", 1]
    out, report = tables_and_json("bench", "rnn", "--device", device, *options)

    assert {each["row"] for each in report["comparisons"]} == set(rows)
    fields = {case["group"]: case["contenders"] for case in report["cases"]}
    for each in report["comparisons"]:
        field, measure = fields[each["group"]], each["measure"]
        ratio = min(field[peer][measure] for peer in each["peers"]) / field[each["ours"]][measure]
        assert each["geometric_mean"] == pytest.approx(ratio)
        assert f"{ratio:.2f}x" in out
        assert all(0 < entry["share_of_tolerance"] <= 1 for entry in field.values())


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer_contenders_are_right_and_leave_torch_flags_alone(case):
    def flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    before, settings = flags(), Settings("cpu", ROWS, repeats=1)
    entries = race.race(case, settings, race.check(case, settings))
    assert [entry.problem for entry in entries.values()] == [None] * 8
    assert all(entry.milliseconds > 0 for entry in entries.values())
    assert flags() == before


@pytest.mark.usefixtures("in_process")
def test_layer_that_ignores_resets_gets_no_time_and_its_row_no_mean(monkeypatch, shown):
    forward = rnn.GRU.forward
    monkeypatch.setattr(rnn.GRU, "forward", lambda self, x, hx, resets: forward(self, x, hx))
    settings = Settings("cpu", ("cudnn", "memory"), repeats=1)
    entries = {case: race.race(case, settings, race.check(case, settings)) for case in CASES}
    report = driver.make_report(settings, entries)

    comparison = report["comparisons"][0]
    assert [ratio is None for ratio in comparison["ratios"].values()] == [False, True]
    assert comparison["geometric_mean"] is comparison["met"] is None
    assert "FAILED GRU 20x9, 8, tf32: wrong" in shown(render, report)


@pytest.mark.parametrize(
    ("ratios", "met"), [((1.1, 4), True), ((0.9, 9), False), ((1.5, 2), False)]
)
def test_target_needs_both_the_mean_and_each_ratio(ratios, met):
    entries = {
        case: {"tf32": Entry(milliseconds=1), "cuDNN tf32": Entry(milliseconds=ratio)}
        for case, ratio in zip(CASES, ratios, strict=True)
    }
    (comparison,) = driver.make_report(Settings("cpu", ("cudnn",)), entries)["comparisons"]
    assert comparison["met"] is met
