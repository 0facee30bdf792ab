import dataclasses
import json

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from torchkeel.bench.attention import contenders, decoding, driver, duels, race
from torchkeel.bench.attention.race import Entry
from torchkeel.bench.attention.suites import FLEX_TUNINGS, Case, Settings, Shape
from torchkeel.bench.attention.workloads import even_heads_causal
from torchkeel.bench.tolerance import Mismatch
from torchkeel.cli.bench.attention import render

SMALL = ["--batch", 2, "--heads", 2, "--length", 200, "--head-dim", 64, "--repeats", 1]
CASE = Case("sdpa", "causal_alibi")


def small_settings():
    """Also makes `race` forget what it built for them in an earlier test."""
    race._compiled_sides.cache_clear()
    return Settings("cpu", torch.float32, batch=2, heads=2, length=100, head_dim=16, repeats=1)


def report_of(**measured):
    return {**driver.describe(small_settings()), "suites": {}, "probes": {}, **measured}


def test_one_run_gives_tables_and_json(tables_and_json, device):
    peer, row_count = {"cpu": ("sdpa", 1), "cuda": ("cudnn", 2)}[device]
    suites = [peer, "cold-start", "compiles", "memory"]
    suites += ["disk-start"] if device == "cuda" else []  # The CPU compiles nothing.
    out, report = tables_and_json(
        "bench", "attention", "--device", device, *SMALL, "--suite", *suites
    )

    rows = report["suites"][peer]["rows"]
    assert len(rows) == row_count
    for row in rows:
        ours, theirs = row["ours"], row["peer"]
        assert 0 < ours["share_of_tolerance"] <= 1
        assert 0 < theirs["share_of_tolerance"] <= 1
        assert row["speedup"]["backward"] == theirs["backward_ms"] / ours["backward_ms"]
        assert f"{row['speedup']['total']:.2f}x" in out

    if device == "cuda":
        disk = report["probes"].pop("disk-start")
        assert (disk["compiles"], disk["disk_hits"] > 0) == (0, True)
    cold, compiles, memory = report["probes"].values()
    assert (cold["compiles"] > 0, cold["disk_hits"]) == (device == "cuda", 0)
    assert f"{cold['seconds']:.2f} s" in out
    assert (compiles["new_lengths"], compiles["new_captured_values"]) == (0, 0)
    assert memory["lengths"] == [200, 400]


def test_every_workload_runs_and_is_checked_without_peers(torchkeel):
    options = ["--suite", "cudnn", "flex", "score-form", "cudnn-shapes", "flash", "block-mask"]
    options += ["--head-dims", 32, 256, "--lengths", 70, "--no-peers", "--workers", 2, "--json"]
    status, out, _ = torchkeel("bench", "attention", "--device", "cpu", *SMALL, *options)
    suites = json.loads(out)["suites"]
    assert status == 0
    assert [len(suite["rows"]) for suite in suites.values()] == [2, 16, 8, 4, 2]
    assert suites["cudnn-shapes"]["rows"][-1]["workload"] == "causal 256 x 70"
    assert json.loads(out)["probes"]["block-mask"]["length"] == 16 * 200
    for row in (row for suite in suites.values() for row in suite["rows"]):
        assert row["ours"]["share_of_tolerance"] <= 1
        assert row["ours"]["forward_ms"] > 0
        assert (row["peer"], row["speedup"]) == (None, None)


def test_wrong_result_is_reported_and_earns_no_ratio(monkeypatch):
    other = Case("flex", "causal")
    right = contenders.ours
    monkeypatch.setattr(contenders, "ours", lambda case, settings: right(other, settings))
    row = driver.make_row("", race.race(CASE, small_settings()))
    assert row["ours"]["problem"].startswith("wrong in batch")
    assert row["peer"]["problem"] is None
    assert row["speedup"] is None


def test_peer_that_cannot_run_leaves_our_times(monkeypatch):
    def broken(case, settings):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(contenders, "peer", broken)
    entries = race.race(CASE, small_settings())
    assert entries["peer"] == Entry(problem="RuntimeError: no kernel")
    assert entries["ours"].backward_ms > 0


def test_shapes_keep_the_number_of_tokens_and_of_features():
    reference = Settings("cpu", torch.float32, batch=4, heads=32, length=8192, head_dim=128)
    fitted = Case("cudnn-shapes", "causal", Shape(256, 2048)).fit(reference)
    assert (fitted.batch, fitted.heads, fitted.length, fitted.head_dim) == (16, 16, 2048, 256)


@pytest.mark.parametrize("workload", ["packed_documents", "learned_relative_bias"])
def test_workloads_that_capture_tensors_are_checked(workload):
    settings = dataclasses.replace(small_settings(), length=300, peers=False)
    assert race.race(Case("captures", workload), settings)["ours"].share_of_tolerance > 0


def test_flex_gets_each_tuning_for_the_learned_bias_alone(monkeypatch):
    monkeypatch.setattr(contenders, "compiled_flex", lambda *_: lambda **options: options)
    settings, learned = small_settings(), Case("captures", "learned_relative_bias")
    given = [contenders.peer(trial, settings)() for trial in learned.trials(settings)]
    assert [options.get("kernel_options", {}) for options in given] == list(FLEX_TUNINGS)
    assert learned.trials(dataclasses.replace(settings, autotune=True)) == [learned]
    assert CASE.trials(settings) == [CASE]


def test_row_has_the_fastest_tuning_of_the_peer_that_is_right(shown):
    trials = Case("captures", "learned_relative_bias").trials(small_settings())
    failed, wrong = Entry(problem="no room"), Entry(1, 1, problem="wrong")
    peers = failed, Entry(2, 9, 0.5), Entry(3, 5, 0.5), wrong, Entry(1, 8, 0.5)
    outcomes = {
        trial: {"ours": Entry(1, 3, 0.5), "peer": peer}
        for trial, peer in zip(trials, peers, strict=True)
    }
    row = driver.row_of_best_peer(outcomes)
    assert (row["speedup"]["total"], row["peer_kernel_options"]) == (2, FLEX_TUNINGS[2])
    suites = {"captures": driver.summarize("captures", [row])}
    report = report_of(suites=suites)
    assert driver.problems(report) == []
    out = " ".join(shown(render, report).split())
    assert f"{FLEX_TUNINGS[2]}, the fastest of 3 working settings. Its defaults fail." in out

    outcomes[trials[-1]] = {"ours": Entry(problem="it crashed")}
    assert driver.row_of_best_peer(outcomes)["speedup"] is None


def test_wrong_gradient_of_a_learned_bias_is_reported(monkeypatch):
    right = race._forward_and_backward

    def shifted(*arguments):
        results, (gradient,) = right(*arguments)
        return results, (gradient.roll(1, dims=1),)

    monkeypatch.setattr(race, "_forward_and_backward", shifted)
    settings = dataclasses.replace(small_settings(), peers=False)
    entries = race.race(Case("captures", "learned_relative_bias"), settings)
    assert "of a learned tensor's gradient are wrong" in entries["ours"].problem


def test_refused_row_is_reported_and_left_out_of_the_mean(shown):
    settings = dataclasses.replace(small_settings(), dtype=torch.float64)
    refused = driver.make_row("double", race.race(CASE, settings))
    timed = driver.make_row("timed", {"ours": Entry(1, 1, 0.5), "peer": Entry(2, 2, 0.5)})
    suites = {"sdpa": driver.summarize("sdpa", [timed, timed, refused])}
    report = report_of(suites=suites)
    assert driver.problems(report) == []
    out = shown(render, report)
    assert "geometric mean, 2 of 3 rows" in out
    assert "REFUSED sdpa/double, ours: flex_attention: query must be float32" in out


def test_host_time_is_shown_beside_the_peer(monkeypatch, shown):
    monkeypatch.setattr(contenders, "compiled_flex", contenders._sdpa_with_bias)
    monkeypatch.setattr(duels, "SMALL_CALLS", 2)
    settings = dataclasses.replace(small_settings(), heads=4)
    probe = duels.host_time(settings)
    report = report_of(probes={"host-time": probe})
    times = probe["microseconds"]
    assert f"({times['peer'] / times['ours']:.2f}x)" in shown(render, report)


def test_decoding_is_a_share_of_the_bandwidth_of_a_copy(shown):
    probe = decoding.bandwidth(small_settings())
    report = report_of(probes={"decoding": probe})
    out = shown(render, report)
    assert "batch 16, 4 query and 1 key heads, 112 keys" in out
    for name in ("contiguous", "paged"):
        cache = probe["caches"][name]
        bytes_read = cache["bytes_per_second"] * cache["microseconds"] / 1e6
        assert bytes_read == pytest.approx(2 * 16 * 112 * 16 * 4)
        assert f"{cache['share_of_copy']:.0%} of a copy's" in out


def test_decoding_that_reads_the_wrong_pages_is_not_timed(monkeypatch):
    right = decoding._shuffled_pages

    def wrong(key, value):
        *pools, table = right(key, value)
        return *pools, table.roll(1)

    monkeypatch.setattr(decoding, "_shuffled_pages", wrong)
    with pytest.raises(Mismatch, match="paged: output"):
        decoding.bandwidth(small_settings())


def test_wrong_block_mask_is_not_timed(monkeypatch):
    monkeypatch.setattr(duels.workloads, "causal_documents", lambda document: even_heads_causal)
    with pytest.raises(Mismatch, match="ours: the block mask keeps the wrong blocks"):
        duels.block_mask(dataclasses.replace(small_settings(), peers=False))


def test_sides_take_turns_and_swap_places():
    calls = []

    def side(name):
        return lambda query, key, value: calls.append(name) or query + key + value

    race.time_in_turns({"a": side("a"), "b": side("b")}, small_settings().random_inputs(), 2)
    assert "".join(calls) == "abbaabba"


def test_summary_is_the_geometric_mean_and_the_minimum_of_complete_suites(shown):
    def row(name, peer_ms):
        return driver.make_row(name, {"ours": Entry(1, 3, 0.5), "peer": Entry(*peer_ms, 0.5)})

    rows = [row("first", (2, 6)), row("second", (8, 24))]
    complete = driver.summarize("flex", rows)
    assert complete["geometric_mean"] == pytest.approx({"forward": 4, "backward": 4, "total": 4})
    assert complete["minimum"] == {"forward": 2, "backward": 2, "total": 2}

    failed = driver.make_row("third", {"ours": Entry(problem="it [crashed]")})
    incomplete = driver.summarize("score-form", [*rows, failed])
    assert (incomplete["geometric_mean"], incomplete["minimum"]) == (None, None)

    suites = {"flex": complete, "score-form": incomplete}
    report = report_of(suites=suites)
    out = shown(render, report)
    assert out.count("geometric mean") == 1
    assert "FAILED score-form/third, ours: it [crashed]" in out


def test_flex_gets_the_block_mask_that_pytorch_would_make():
    made = contenders.torch_block_mask(even_heads_causal, heads=3, length=300, device="cpu")
    expected = create_block_mask(even_heads_causal, None, 3, 300, 300, "cpu")
    for actual, wanted in zip(made.as_tuple(), expected.as_tuple(), strict=True):
        assert actual.equal(wanted) if torch.is_tensor(wanted) else actual == wanted
