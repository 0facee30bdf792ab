"""`torchkeel doctor`. tests/topology has its checks of drivers and links."""

import dataclasses
import json
import re

import pytest
import torch

from torchkeel import _native, attention, image, rnn, sparse, topology
from torchkeel.doctor import _families, _installation

needs_cuda_build = pytest.mark.skipif(not _native.build_info().with_cuda, reason="has no cache")


@pytest.fixture(autouse=True)
def torch_sees_no_gpu(monkeypatch):
    if topology.discover().devices:
        monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def faults(out):
    return [row for row in json.loads(out)["findings"] if row["status"] == "fault"]


def test_sound_installation_passes_and_names_each_back_end(tables_and_json):
    random_state = torch.get_rng_state()
    out, report = tables_and_json("doctor")
    assert "0 fault(s)" in out
    findings = report["findings"]
    summaries = {row["subject"]: row["summary"] for row in findings}
    assert {"torch", "driver", "NVRTC", "CPU", "kernel cache", "topology"} <= summaries.keys()
    for library in "fmt", "Highway", "libjpeg-turbo", "nlohmann/json", "torch":
        assert re.search(rf"{library} [1-9]\d?\.\d\d?\.\d\b", summaries["built with"])
    for family in "attention", "sparse", "image", "rnn":
        assert summaries[family].startswith("back end cpu")
        assert "No GPU back end ran: " in summaries[family]
    assert all(row["remedy"] for row in findings if row["status"] != "ok")
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("family", "owner", "name", "spoil"),
    [
        ("attention", attention, "flex_attention", lambda result: result * 1.001),
        ("sparse", sparse, "scaled_linear", lambda result: result * torch.nan),
        ("image", image, "decode_jpeg", lambda result: result + 2),
        ("rnn", rnn.LSTM, "forward", lambda result: (result[0] + 1e-4, result[1])),
        ("sparse", sparse, "compress", lambda result: 1 / 0),
    ],
)
def test_wrong_result_or_error_is_a_fault(torchkeel, monkeypatch, family, owner, name, spoil):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: spoil(sound(*given, **named)))
    status, out, _ = torchkeel("doctor", "--json")
    assert status == 1
    assert [row["subject"] for row in faults(out)] == [family]


def test_back_end_that_declines_is_a_warning_with_its_reason():
    def refuse(device):
        raise ValueError("it needs a Hopper GPU")

    def pass_on(device):
        return _families.Trial("cpu", torch.zeros(1), torch.zeros(1), 0, "rocJPEG is missing")

    for trial, reason in (refuse, "needs a Hopper GPU"), (pass_on, "rocJPEG is missing"):
        [finding] = _families._check("image", trial, "cuda:0", None)
        assert finding.status == "warning"
        assert finding.summary.endswith(reason)


@pytest.mark.parametrize(
    ("torch_cuda", "status", "remedy"),
    [
        (None, "warning", "Install a CUDA build of torch"),
        ("13.0", "fault", "Update the driver, or install torch for CUDA 12"),
        ("12.9", "fault", "Mend any fault of the driver"),
    ],
)
def test_torch_that_cannot_use_the_gpu_is_explained(monkeypatch, torch_cuda, status, remedy):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    gpu = {"vendor": "nvidia", "cuda_version": "12.8", "devices": [object()]}
    [finding] = _installation.check_torch(dataclasses.replace(topology.discover(), **gpu))
    assert finding.status == status
    assert finding.remedy.startswith(remedy)


@needs_cuda_build
def test_cache_is_counted_and_never_created(monkeypatch, tmp_path):
    folder = tmp_path / "café" / "kernels"
    monkeypatch.setenv("TORCHKEEL_CACHE_DIR", str(folder))
    assert next(_installation.check_kernel_cache())[1:3] == (
        "ok",
        f"{folder}: 0 kernel(s), 0.0 MiB",
    )
    assert list(tmp_path.iterdir()) == []


def test_forced_back_end_is_a_note(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_BACKEND", "auto")
    assert list(_installation.check_forced_backend()) == []
    monkeypatch.setenv("TORCHKEEL_BACKEND", "sm80")
    [finding] = _installation.check_forced_backend()
    assert finding.status == "note"
    assert "TORCHKEEL_BACKEND=sm80" in finding.summary


@needs_cuda_build
def test_cache_that_cannot_be_written_is_a_warning(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHKEEL_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    [finding] = _installation.check_kernel_cache()
    assert finding.status == "warning"
    assert "cannot be written (Not a directory)" in finding.summary
