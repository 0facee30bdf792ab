"""Importing the package has no side effect, and fails clearly where it cannot work."""

import os
import runpy
from importlib import metadata
from pathlib import Path

import pytest
import torch
from processes import run_python

import torchkeel
from torchkeel import _native

SIDE_EFFECTS = """
import os, pathlib, sys, torch

def observe():
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "files": sorted(pathlib.Path(sys.argv[1]).rglob("*")),
        "cuda": torch.cuda.is_initialized(),
        "driver": "libcuda.so" in pathlib.Path("/proc/self/maps").read_text(),
    }

before = observe()
import torchkeel, torchkeel.distributed, torchkeel.attention, torchkeel.rnn, torchkeel.sparse
assert not {"torch.distributed.tensor", "torch._dynamo"} & sys.modules.keys()
assert observe() == before, (before, observe())
assert torchkeel._native.jit_statistics() == (0, 0)
"""


def test_import_creates_no_cuda_context_thread_or_file(tmp_path):
    unset = {name: None for name in os.environ if "CACHE" in name}
    run_python("-c", SIDE_EFFECTS, tmp_path, HOME=tmp_path, TMPDIR=tmp_path, **unset)


EAGER_CALL = """
import sys, torch
from torchkeel.attention import create_block_mask, flex_attention

x = torch.ones(1, 1, 9, 64, device=sys.argv[1], dtype=torch.bfloat16, requires_grad=True)
mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 9, 9, x.device)
flex_attention(x, x, x, lambda score, b, h, q, k: score.tanh(), mask).sum().backward()
assert x.grad.isfinite().all()
assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys()
"""


def test_eager_attention_needs_no_compiler_and_prints_nothing(device, tmp_path):
    environment = {"PATH": "", "TORCHKEEL_CACHE_DIR": tmp_path}
    result = run_python("-W", "ignore", "-c", EAGER_CALL, device, **environment)
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.parametrize("version", ["2.9.1+cu128", "1.13.1"])
def test_too_old_torch_gets_one_clear_message(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError) as error:
        runpy.run_path(_native.__file__)
    assert str(error.value) == f"torchkeel needs torch 2.10 or later, got {version}"
    assert error.value.__context__ is None


def test_unbuilt_checkout_says_how_to_build(tmp_path):
    copy = tmp_path / "_native.py"
    copy.write_text(Path(_native.__file__).read_text())
    with pytest.raises(ImportError, match=r"not built.*pip install"):
        runpy.run_path(str(copy))


def test_families_are_attributes_of_the_package():
    assert torchkeel.__getattr__("attention").__name__ == "torchkeel.attention"
    assert not hasattr(torchkeel, "no_such_family")


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_prefers_the_nvrtc_that_came_with_torch():
    installed = [
        file.locate().resolve()
        for distribution in metadata.distributions()
        if "nvrtc" in distribution.name
        for file in distribution.files
    ]
    if not installed:
        pytest.skip("NVRTC did not come from pip")
    assert Path(_native._nvrtc_of_torch(torch.version.cuda)).resolve() in installed


def test_nvrtc_that_pip_did_not_install_is_left_to_the_loader():
    assert _native._nvrtc_of_torch("99.1") == "libnvrtc.so.99"
