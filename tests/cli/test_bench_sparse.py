import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from torchkeel import sparse
from torchkeel.bench import bandwidth
from torchkeel.bench.options import with_defaults
from torchkeel.bench.sparse import Sparse, contenders

SHAPE = (128, 256)


def gpu_suite(*tokens):
    """A GPU's contenders, on the CPU's inputs."""
    suite = Sparse("cuda", shapes=(SHAPE,), tokens=tokens).declare()["batches"]
    cases = [
        case._replace(inputs=partial(contenders.Product, SHAPE, count, torch.bfloat16, "cpu"))
        for case, count in zip(suite.cases, tokens, strict=True)
    ]
    return suite._replace(cases=cases)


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

    torchao = SimpleNamespace(
        __file__=__file__, rowwise_scaled_linear_sparse_cutlass_f8f8=sparse.scaled_linear
    )
    monkeypatch.setitem(sys.modules, "torchao.ops", torchao)
    monkeypatch.setattr("torchkeel.bench.harness.is_installed", lambda peer: True)
    monkeypatch.setattr(bandwidth, "MAX_COPIES", 1)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_cslt_compress", torch.clone)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", sparse_mm)


def test_one_run_gives_tables_and_json(tables_and_json, device):
    options = ["--shape", "128x256", "--tokens", 1, 16, 600, "--bandwidth-size", 256]
    options += ["--suite", "linear", "bandwidth", "memory", "--repeats", 1]
    out, report = tables_and_json("bench", "sparse", "--device", device, *options)

    groups = report["groups"]
    tokens = {name: [row["tokens"] for row in group["rows"]] for name, group in groups.items()}
    assert tokens == {"batches": [16, 600], "one_token": [1]}
    for row in (row for group in groups.values() for row in group["rows"]):
        entries = row["contenders"]
        assert all(0 < entry["share_of_tolerance"] <= 1 for entry in entries.values())
        assert "linear" in row["speedup"]
        for name, ours, peer in (x for x in contenders.RIVALS if x[2].name in entries):
            ratio = entries[peer.name]["milliseconds"] / entries[ours.name]["milliseconds"]
            assert row["speedup"][name] == ratio
            assert f"{ratio:.2f}x" in out

    packing, memory = report["probes"].values()
    moved = {
        name: rate["bytes_per_second"] * rate["microseconds"] / 1e6
        for name, rate in packing["operations"].items()
    }
    dense = 256**2 * getattr(torch, with_defaults(Sparse, device).dtype).itemsize
    assert moved == pytest.approx(
        {"compress": 256**2 * 1.625, "quantize_rows": dense + 256 * (256 + 4), "copy": 2 * dense}
    )
    assert memory["bytes_per_element"] == 0.625


@pytest.mark.usefixtures("gpu_contenders")
@pytest.mark.parametrize("workers", [1, 2])
def test_cusparselt_races_with_its_fastest_right_algorithm(measured, monkeypatch, workers):
    searches = mock.Mock(wraps=contenders._cusparselt_variants)
    monkeypatch.setattr(contenders, "_cusparselt_variants", searches)
    result = measured(gpu_suite(3, 16), workers)
    for entries in result.rows.values():
        assert [entry["problem"] for entry in entries.values()] == [None] * 8
        assert entries["cusparselt"]["note"].startswith("algorithm 3")
        assert entries["cusparselt"]["note"].endswith("of 6 variants")
    assert (searches.call_count, contenders._trials) == (2, {})


@pytest.mark.usefixtures("gpu_contenders")
def test_failing_peer_and_wrong_output_lose_only_their_own_ratios(measured, monkeypatch):
    def wrong(problem):
        right = contenders.FAST.make(problem)
        return right._replace(calls=[lambda: 1.1 * right.once()])

    monkeypatch.setattr(torch, "_cslt_sparse_mm", mock.Mock(side_effect=RuntimeError("no kernel")))
    suite = gpu_suite(16)
    (case,) = suite.cases
    case.ours[1] = case.ours[1]._replace(make=wrong)
    result = measured(suite)
    entries, means = result.rows["128x256, 16"], result.means()["geometric_mean"]
    assert entries["cusparselt"]["problem"] == "RuntimeError: no kernel"
    assert entries["accurate"]["problem"].startswith("wrong: ")
    assert [peer for peer, ratio in means.items() if ratio] == ["fp8_fast", "torchao", "linear"]


def test_without_peers_only_ours_run(measured, monkeypatch):
    monkeypatch.setattr(bandwidth, "MAX_COPIES", 1)
    suite = Sparse("cpu", shapes=((37, 75),), tokens=(3,)).declare()["batches"]
    (entries,) = measured(suite, no_peers=True).rows.values()
    assert [(name, entry["problem"]) for name, entry in entries.items()] == [("layer", None)]


@pytest.mark.parametrize("operation", ["compress", "quantize_rows"])
def test_wrong_packing_is_not_timed(measured, monkeypatch, operation):
    def spoiled(*arguments, **options):
        values, rest = right(*arguments, **options)
        return values.view(torch.uint8).roll(1, 0).view(values.dtype), rest

    right = getattr(sparse, operation)
    monkeypatch.setattr(bandwidth, "MAX_COPIES", 1)
    monkeypatch.setattr(sparse, operation, spoiled)
    settings = Sparse("cpu", suites=("bandwidth",), bandwidth_size=64)
    entry = measured(settings.declare()["bandwidth"]).rows["64x64"][operation]
    assert entry["problem"].startswith(f"wrong: {operation}")
    assert entry["milliseconds"] is None


def test_other_models_layers_run_in_the_default_mode_beside_linear(measured, monkeypatch):
    monkeypatch.setattr(bandwidth, "MAX_COPIES", 1)
    monkeypatch.setattr("torchkeel.bench.sparse.PUBLISHED", [SHAPE])
    monkeypatch.setattr("torchkeel.bench.sparse.PUBLISHED_TOKENS", [3])
    result = measured(Sparse("cpu", suites=("published",)).declare()["published"])
    assert result.contenders == ["default layer", "linear"]
    assert result.means()["minimum"]["linear"] > 0


def test_rotated_weights_overflow_the_cache(monkeypatch):
    monkeypatch.setattr(bandwidth, "_last_cache_bytes", lambda device: 1000)
    assert len(bandwidth.rotation(object, 400, "cpu")) * 400 >= 3 * 1000
