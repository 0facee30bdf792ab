import importlib
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from torchkeel import attention
from torchkeel.bench.attention import peers, problems
from torchkeel.bench.attention.layers import PUBLISHED
from torchkeel.bench.attention.problems import Dense, Packed
from torchkeel.bench.attention.suites import Sizes, declare
from torchkeel.bench.race import entry
from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.workloads import causal, even_heads_causal
from torchkeel.testing.tolerance import Mismatch

SMALL = ["--batch", 2, "--heads", 2, "--length", 200, "--head-dim", 64, "--repeats", 1]
SIZES = Sizes("cpu", dtype="float32", batch=2, heads=8, length=150, head_dim=16)


def suite(name, **changes):
    return declare(replace(SIZES, **changes))[name]


@pytest.fixture
def run_small(torchkeel, same_process):
    def run(*options):
        status, out, _ = torchkeel(
            "bench", "attention", "--device", "cpu", *SMALL, "--json", *options
        )
        assert status == 0, json.loads(out)["problems"]
        return json.loads(out)

    return run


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
        fastest = min(each["backward_ms"] for each in row["peers"].values())
        assert row["speedup"]["backward"] == fastest / ours["backward_ms"]
        assert f"{row['speedup']['total']:.2f}x" in out

    if device == "cuda":
        disk = report["probes"].pop("disk-start")
        assert (disk["compiles"], disk["disk_hits"] > 0) == (0, True)
    cold, compiles, memory = report["probes"].values()
    assert (cold["compiles"] > 0, cold["disk_hits"]) == (device == "cuda", 0)
    assert f"seconds {cold['seconds']}," in out
    assert (compiles["new_lengths"], compiles["new_captured_values"]) == (0, 0)
    assert memory["lengths"] == [200, 400]


def test_dense_suites_run_and_are_checked_without_peers(torchkeel):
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


def test_packed_sequences_other_widths_and_captures_are_checked(run_small):
    options = "--suite packed widths captures --dtype bfloat16 --no-peers"
    suites = run_small(*options.split())["suites"]
    assert [len(suite["rows"]) for suite in suites.values()] == [2, 9, 2]
    for row in (row for suite in suites.values() for row in suite["rows"]):
        assert 0 < row["ours"]["share_of_tolerance"] <= 1
    widest = suites["widths"]["rows"][-1]
    operations = 4 * 512 * 200 * 201 / 2
    assert widest["workload"] == "causal 512 x 200"
    for phase, factor in ("forward", 1), ("backward", 2.5):
        done = widest["ours"][f"{phase}_tflops"] * widest["ours"][f"{phase}_ms"] * 1e9
        assert done == pytest.approx(factor * operations)


def test_pages_are_compared_with_our_own_other_calls(run_small):
    rows = run_small("--suite", "paged", "--no-peers")["suites"]["paged"]["rows"]
    assert [list(row["speedup"]) for row in rows] == [["unpaged"]] * 2 + [["two calls"]] * 2
    assert all(
        0 < row[side]["share_of_tolerance"] <= 1 for row in rows for side in ("ours", "peer")
    )


def test_scaling_compares_the_time_and_the_memory_of_ten_times_the_tokens(run_small):
    for row in run_small("--suite", "scaling", "--batch", 1)["suites"]["scaling"]["rows"]:
        smaller, larger = row["ours"], row["peer"]
        assert (smaller["tokens"], larger["tokens"]) == (1000, 10000)
        assert row["speedup"]["time"] == larger["milliseconds"] / smaller["milliseconds"]
        assert "memory" in row["speedup"]


def test_reference_sizes_are_the_documented_ones():
    def arguments(name):
        return [case.inputs.args for case in declare(Sizes("cuda"))[name].cases]

    def shapes(name):
        return [case.inputs.args[0][:4] for case in declare(Sizes("cuda"))[name].cases]

    assert (16, 16, 2048, 256) in shapes("cudnn-shapes")
    narrow = [(4, 32, 4096, width) for width in (72, 80, 96)]
    assert shapes("widths")[::2] == [*narrow, (1, 128, 4096, 192), (2, 16, 8192, 512)]
    assert shapes("head-dims")[3:6] == [(4, 32, 8192, 128)] * 2 + [(2, 32, 4096, 128)]
    assert shapes("real") == [layer[:4] for layer in PUBLISHED.values()]
    assert declare(Sizes("cuda"))["scaling"].cases[0].inputs()[:4] == (1, 8, 163840, 64)
    layer, lengths = arguments("paged")[-1]
    assert (lengths, layer.keys, layer.key_heads) == ([512] + [1] * 31, 4096, 8)
    for (_, lengths), mean in zip(arguments("packed"), (200, 2000), strict=True):
        assert (sum(lengths), len(lengths)) == (32768, pytest.approx(32768 / mean, rel=0.3))


def test_workload_is_run_in_each_suite_that_has_it(run_small):
    report = run_small("--workload", "causal_alibi")
    assert (list(report["suites"]), report["probes"]) == (["sdpa"], {})


def test_flash_attention_4_and_torchs_varlen_get_their_layouts_and_true_lengths(
    measured, monkeypatch
):
    def dense(*by_token, causal, deterministic):
        by_head = (x.transpose(1, 2) for x in by_token)
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal)
        return output.transpose(1, 2), None

    def varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, window_size):
        assert max_q == max_k == cu_q.diff().max()
        return attention.varlen_attn(q, k, v, cu_q, cu_k, window_size=window_size, enable_gqa=True)

    def packed(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
        packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return varlen(q, k, v, *packing, window_size=(-1, 0 if causal else -1)), None

    library = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=packed)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", library)
    monkeypatch.setattr(importlib.import_module("torch.nn.attention.varlen"), "varlen_attn", varlen)
    monkeypatch.setattr("torchkeel.bench.harness.is_installed", lambda peer: True)
    for entries in measured(suite("packed")).rows.values():
        assert [
            bool(each["milliseconds"] and not each["problem"]) for each in entries.values()
        ] == [True] * 3
    result = measured(suite("cudnn"))
    for entries in result.rows.values():
        assert (bool(entries["cuDNN"]["refused"]), entries["FA4"]["problem"]) == (True, None)
        assert {each.best_peer(entries) for each in result.comparisons} == {"FA4"}


@pytest.mark.parametrize("result", range(4))
@pytest.mark.parametrize("token", [0, -1])
def test_long_window_is_checked_at_both_ends(result, token):
    problem = Dense(SIZES.layer(batch=1, heads=1, length=3000, workload="sliding_window"))
    run = problem.run(attention.flex_attention, mask_mod=problem.workload.mask_mod)
    results = [x.detach() for x in run.once()]
    assert run.check(results)["share_of_tolerance"] > 0
    results[result][:, :, token] += 0.1
    with pytest.raises(Mismatch, match="from batch 0, key head 0"):
        run.check(results)


def test_attention_across_a_boundary_is_wrong_and_so_is_nan_outside_the_samples():
    def attend(starts):
        options = {"window_size": (-1, 0), "enable_gqa": True}
        return problem.run(lambda *x: attention.varlen_attn(*x, starts, **options)).once()

    problem = Packed(SIZES.layer(key_heads=2), [10, 20, 30, 40, 50])
    with pytest.raises(Mismatch, match="token 100: output"):
        problem.check(*attend(problem.query_starts[[0, 1, 2, 3, 5]]))
    output, *gradients = attend(problem.query_starts)
    gradients[1][15] = torch.nan
    with pytest.raises(Mismatch, match="grad_key is not finite"):
        problem.check(output, *gradients)


def test_wrong_gradient_of_a_learned_bias_is_found():
    problem = Dense(SIZES.layer(workload="learned_relative_bias"))
    run = problem.run(lambda *x: attention.flex_attention(*x, problem.workload.score_mod))
    *results, learned = run.once()
    with pytest.raises(Mismatch, match="of a learned tensor's gradient are wrong"):
        problem.check(*results, learned.roll(1, dims=1))


def test_wrong_result_is_reported_and_earns_no_ratio(torchkeel, same_process, monkeypatch):
    right = attention.flex_attention
    monkeypatch.setattr(attention, "flex_attention", lambda *x, **_: right(*x[:3], mask_mod=causal))
    status, out, _ = torchkeel("bench", "attention", "--device", "cpu", *SMALL, "--suite", "sdpa")
    assert status == 1
    assert "FAILED sdpa/causal_alibi, ours: wrong: from batch 0" in out
    assert "causal_alibi - - -" in " ".join(out.split())


def test_case_that_we_refuse_is_no_failure(measured):
    (entries,) = measured(suite("sdpa", dtype="float64")).rows.values()
    assert entries["ours"]["problem"] is None
    assert "flex_attention: query must be float32" in entries["ours"]["refused"]


def test_flex_gets_each_tuning_for_the_learned_bias_alone():
    def tunings(**changes):
        return [case.peers[0].make.args[0] for case in suite("captures", **changes).cases]

    assert tunings() == [{}, *peers.FLEX_TUNINGS]
    assert tunings(autotune=True) == [{}, {}]


def test_row_has_the_fastest_tuning_of_flex_that_is_right():
    times = [entry(problem="no room"), *(entry(milliseconds=each) for each in (11, 8, 2, 9))]
    times[3]["problem"] = "wrong"
    heats = [{"ours": entry(milliseconds=4), "flex": flex} for flex in times]
    merge = suite("captures").merge
    flex, options = merge(heats)["flex"], peers.FLEX_TUNINGS[2]
    assert (flex["milliseconds"], flex["kernel_options"], flex["problem"]) == (8, options, None)
    assert f"{options} is the fastest of 5 settings" in flex["remark"]
    heats[-1]["ours"] = entry(problem="it crashed")
    assert merge(heats)["ours"]["problem"] == "it crashed"


def test_host_time_is_beside_compiled_flexs(run_small, monkeypatch):
    def eager(layer, autotune):
        workload, _ = problems.workload_of(layer)
        mods = {"score_mod": workload.score_mod, "mask_mod": workload.mask_mod}
        return lambda *x, kernel_options: attention.flex_attention(*x, **mods)

    monkeypatch.setattr(peers, "compiled_flex", eager)
    monkeypatch.setattr("torchkeel.bench.attention.suites.SMALL_CALLS", 2)
    assert list(run_small("--suite", "host-time")["probes"]["host-time"]["microseconds"]) == [
        "ours",
        "peer",
    ]


def test_each_entry_point_has_its_small_call_beside_torchs(run_small, monkeypatch):
    monkeypatch.setattr("torchkeel.bench.attention.suites.SMALL_CALLS", 2)
    report = run_small("--suite", "small-calls", "--dtype", "bfloat16")
    rows = report["suites"]["small-calls"]["rows"]
    assert len(rows) == 3
    for row in rows:
        assert 0 < row["ours"]["share_of_tolerance"] <= 1
        assert row["speedup"]["SDPA"] == row["peer"]["milliseconds"] / row["ours"]["milliseconds"]


def test_flash_attn_func_and_its_peer_get_tensors_in_its_layout(measured):
    found = suite("flash-attn", dtype="bfloat16")
    assert all(x.transpose(1, 2).is_contiguous() for x in found.cases[0].inputs().inputs[:4])
    for entries in measured(found).rows.values():
        assert [0 < entries[name]["share_of_tolerance"] <= 1 for name in ("ours", "FA2")] == [1, 1]


def test_decoding_is_a_share_of_the_bandwidth_of_a_copy(run_small):
    probe = run_small("--suite", "decoding")["probes"]["decoding"]
    assert [probe[size] for size in ("batch", "heads", "key_heads", "keys")] == [16, 4, 1, 256]
    for name in ("contiguous", "paged"):
        cache = probe["caches"][name]
        bytes_read = cache["bytes_per_second"] * cache["microseconds"] / 1e6
        assert bytes_read == pytest.approx(2 * 16 * 256 * 64 * 4)
        assert cache["share_of_copy"] == cache["bytes_per_second"] / probe["copy_bytes_per_second"]


def test_decoding_that_reads_the_wrong_pages_is_not_timed(measured, monkeypatch):
    def wrong(problem, size):
        *pools, table = right(problem, size)
        return *pools, table.roll(1)

    right = Packed.pages
    monkeypatch.setattr(Packed, "pages", wrong)
    (entries,) = measured(suite("decoding")).rows.values()
    assert [name for name, each in entries.items() if not each["milliseconds"]] == ["paged"]


def test_wrong_block_mask_is_not_timed(measured, monkeypatch):
    monkeypatch.setattr(workloads, "causal_documents", lambda document: even_heads_causal)
    (entries,) = measured(suite("block-mask"), no_peers=True).rows.values()
    assert entries["ours"]["problem"] == "wrong: the block mask keeps the wrong blocks"
    assert entries["ours"]["milliseconds"] is None


def test_flex_gets_the_block_mask_that_pytorch_would_make():
    layer = SIZES.layer(heads=3, length=300, workload="even_heads_causal")
    made = peers.torch_block_mask(even_heads_causal, layer)
    expected = create_block_mask(even_heads_causal, None, 3, 300, 300, "cpu")
    for actual, wanted in zip(made.as_tuple(), expected.as_tuple(), strict=True):
        assert actual.equal(wanted) if torch.is_tensor(wanted) else actual == wanted


def test_published_layers_are_checked_in_their_own_layouts(measured):
    found = suite("real", batch=1, length=100)
    query, key, *_ = found.cases[2].inputs().inputs
    assert (query.stride(2), key.data_ptr() - query.data_ptr()) == (3 * 12 * 64, 12 * 64 * 2)
    rows = measured(found, no_peers=True).rows
    assert len(rows) >= 20
    assert all(0 <= row["ours"]["share_of_tolerance"] <= 1 for row in rows.values())


@pytest.mark.parametrize("applied", [0, 0.2])
def test_dropout_at_another_rate_is_wrong(applied):
    def attend(*operands, dropout_p=0, **options):
        return attention.scaled_dot_product_attention(*operands, dropout_p=dropout_p and applied)

    run = Dense(SIZES.layer(dropout=0.1)).as_sdpa(attend)
    with pytest.raises(Mismatch, match="dropout moved a result"):
        run.check(run.once())


def test_grouped_and_deterministic_cases_are_checked(run_small):
    options = "--suite head-dims deterministic --head-dims 64 --dtype bfloat16 --no-peers"
    for found in run_small(*options.split())["suites"].values():
        assert found["rows"][-1]["workload"] == "causal 64 x 100, grouped"
        assert all(0 < row["ours"]["share_of_tolerance"] <= 1 for row in found["rows"])


@pytest.mark.parametrize("factor", [1, 1.1])
def test_eight_bits_are_timed_beside_sixteen_if_their_error_is_small(measured, monkeypatch, factor):
    def attend(*operands, precision=None, **options):
        return right(*operands, precision=precision, **options) * (factor if precision else 1)

    right = attention.flex_attention
    monkeypatch.setattr(attention, "flex_attention", attend)
    result = measured(suite("eight-bit", dtype="bfloat16", heads=1))
    assert [bool(result.speedup(row)["bfloat16"]) for row in result.rows] == [factor == 1] * 2


def test_small_caches_count_the_bytes_that_they_hold(measured):
    result = measured(suite("small-caches", dtype="bfloat16", batch=1, heads=4, length=64))
    float8, latent, _ = result.rows.values()
    sides = float8["float8"], float8["ours"], latent["ours"]
    read = [round(x["bytes_per_second"] * x["microseconds"] / 1e6) for x in sides]
    assert read == [2 * 8 * 64 * 16, 4 * 8 * 64 * 16, 2 * 32 * 64 * 576]
    assert result.speedup("float8")["float8"] == sides[1]["milliseconds"] / sides[0]["milliseconds"]
