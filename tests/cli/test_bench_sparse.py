import dataclasses
import time
from unittest import mock

import pytest
import torch

from torchkeel.bench.sparse import contenders, driver, race, workloads
from torchkeel.bench.sparse.race import Entry
from torchkeel.bench.sparse.workloads import REFERENCE_SETTINGS, Case, Shape
from torchkeel.bench.worker import Crew
from torchkeel.cli.bench.sparse import render

SHAPE = Shape(128, 256)
SETTINGS = dataclasses.replace(REFERENCE_SETTINGS["cpu"], dtype=torch.bfloat16, repeats=1)


@pytest.fixture
def gpu_contenders(monkeypatch):
    """Lets them run on the CPU, with stand-ins for the peers that need a GPU."""

    def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum):
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    def sparse_mm(weight, columns, out_dtype, transpose_result, alg_id):
        """Algorithm 0 is slow, 1 is missing, 2 is wrong, 3 is right and there are no more."""
        if alg_id not in (0, 2, 3) or columns.shape[1] % 16:
            raise RuntimeError("not supported")
        time.sleep({0: 0.06, 2: 0, 3: 0.002}[alg_id])
        output = (weight.float() @ columns.float() * (alg_id != 2)).to(out_dtype)
        return output.t().contiguous() if transpose_result else output

    monkeypatch.setitem(contenders.RIVALS, "cpu", contenders.RIVALS["cuda"])
    monkeypatch.setattr(workloads, "MAX_COPIES", 1)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_cslt_compress", torch.clone)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", sparse_mm)


def test_one_run_gives_tables_and_json(tables_and_json, device):
    options = ["--shape", "128x256", "--tokens", 1, 16, 600, "--bandwidth-size", 256]
    options += ["--suite", *workloads.SUITES, "--repeats", 1]
    out, report = tables_and_json("bench", "sparse", "--device", device, *options)

    groups = report["groups"]
    tokens = {name: [row["tokens"] for row in group["rows"]] for name, group in groups.items()}
    assert tokens == {"batches": [16, 600], "one_token": [1]}
    for row in (row for group in groups.values() for row in group["rows"]):
        entries = row["contenders"]
        assert all(0 < entry["share_of_tolerance"] <= 1 for entry in entries.values())
        for peer, ours in contenders.RIVALS[device].items():
            ratio = entries[peer]["microseconds"] / entries[ours]["microseconds"]
            assert row["speedup"][peer] == ratio
            assert f"{ratio:.2f}x" in out

    bandwidth, memory = report["probes"].values()
    moved = {
        name: rate["bytes_per_second"] * rate["microseconds"] / 1e6
        for name, rate in bandwidth["operations"].items()
    }
    dense = 256**2 * REFERENCE_SETTINGS[device].dtype.itemsize
    assert moved == pytest.approx(
        {"compress": 256**2 * 1.625, "quantize_rows": dense + 256 * (256 + 4), "copy": 2 * dense}
    )
    assert memory["bytes_per_element"] == 0.625


@pytest.mark.usefixtures("gpu_contenders")
def test_cusparselt_races_with_its_fastest_right_algorithm():
    entries = race.race(Case(SHAPE, 1), SETTINGS)
    assert [entry.problem for entry in entries.values()] == [None] * 7
    assert entries["cusparselt"].note.startswith("algorithm 3")
    assert entries["cusparselt"].note.endswith("of 6 variants")


@pytest.mark.usefixtures("gpu_contenders")
def test_failing_peer_and_wrong_output_lose_only_their_own_ratios(monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no kernel")

    def wrong(problem):
        right = contenders.OURS["fast"](problem)
        return right._replace(calls=[lambda: 1.1 * right.calls[0]()])

    monkeypatch.setattr(torch, "_cslt_sparse_mm", broken)
    monkeypatch.setitem(contenders.OURS, "accurate", wrong)
    entries = race.race(Case(SHAPE, 16), SETTINGS)
    assert entries["cusparselt"] == Entry(problem="RuntimeError: no kernel")
    assert entries["accurate"].problem.startswith("wrong: ")
    speedup = driver.make_row(Case(SHAPE, 16), entries, SETTINGS)["speedup"]
    assert [peer for peer, ratio in speedup.items() if ratio] == ["fp8_fast", "linear"]


def test_without_peers_only_ours_run(monkeypatch):
    monkeypatch.setattr(workloads, "MAX_COPIES", 1)
    entries = race.race(Case(Shape(37, 75), 3), dataclasses.replace(SETTINGS, peers=False))
    assert [(name, entry.problem) for name, entry in entries.items()] == [("layer", None)]


@pytest.mark.usefixtures("gpu_contenders")
def test_means_leave_out_one_token_and_incomplete_peers(shown):
    def row(tokens, peer_time, **changes):
        entries = {name: Entry(1, 0.5) for name in contenders.OURS}
        entries |= {name: Entry(peer_time, 0.5) for name in contenders.PEERS}
        return driver.make_row(Case(SHAPE, tokens), entries | changes, SETTINGS)

    rows = [row(1, 100), row(16, 2), row(128, 8, cusparselt=Entry(problem="it [crashed]"))]
    report = driver.make_report(SETTINGS, rows, {})
    batches = report["groups"]["batches"]
    assert batches["geometric_mean"] == pytest.approx(
        {"fp8_fast": 4, "cusparselt": None, "fp8_accurate": 4, "linear": 4}
    )
    assert batches["minimum"] == {"fp8_fast": 2, "cusparselt": None, "fp8_accurate": 2, "linear": 2}
    assert "FAILED 128x256, 128, cusparselt: it [crashed]" in shown(render, report)


def test_rotated_weights_overflow_the_cache(monkeypatch):
    monkeypatch.setattr(workloads, "_last_cache_bytes", lambda device: 1000)
    assert len(workloads.rotation(object, 400, "cpu")) * 400 >= 3 * 1000


@pytest.mark.usefixtures("gpu_contenders", "same_process")
def test_cases_prepared_by_many_workers_try_cusparselt_once_each(monkeypatch):
    trials = mock.Mock(wraps=contenders._cusparselt_trial)
    monkeypatch.setattr(contenders, "_cusparselt_trial", trials)
    monkeypatch.setattr(driver, "_worker_count", lambda settings, cases: 2)
    settings = dataclasses.replace(SETTINGS, shapes=(SHAPE,), tokens=(1, 16), suites=("linear",))
    report = driver.run(settings, Crew(1, print))
    assert driver.problems(report) == []
    assert (trials.call_count, contenders._prepared_trials) == (2, {})
