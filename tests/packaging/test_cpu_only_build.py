"""`pip install .` on a machine with no CUDA headers."""

import shutil
from pathlib import Path

import pytest
import torch
from processes import run_python

ROOT = Path(__file__).parents[2]

USE = """
import sys, torch, torchkeel

assert torchkeel.__file__.startswith(sys.argv[1])
assert not torchkeel._native.build_info().with_cuda
assert torchkeel._native.jit_statistics() == (0, 0)
x = torch.randn(1, 2, 40, 16)
expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
torch.testing.assert_close(torchkeel.attention.flex_attention(x, x, x), expected)
"""


def python_with_only_torch(folder):
    """An interpreter whose packages are torch's headers and nothing of NVIDIA's."""
    run_python("-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    for path in Path(torch.__file__).parents[1].glob("torch*"):
        (packages / path.name).symlink_to(path)
    return folder / "bin/python"


@pytest.mark.builds
def test_without_cuda_headers_it_builds_for_the_cpu_and_says_so(tmp_path):
    build, full_build, target = tmp_path / "build", ROOT / "build/wheel", tmp_path / "target"
    if full_build.exists():
        shutil.copytree(full_build / "_deps", build / "_deps", symlinks=True)
    launcher = ("sh", Path(__file__).with_name("borrow_object.sh"), full_build, build)
    defines = {
        "CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit": "ON",
        "Python_EXECUTABLE": python_with_only_torch(tmp_path / "python"),
        "CMAKE_CXX_COMPILER_LAUNCHER": ";".join(map(str, launcher)),
        "CMAKE_CXX_FLAGS_RELEASE": "-O0 -DNDEBUG",  # To build sooner.
    }
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--target", target]
    options += [f"-Cbuild-dir={build}", *(f"-Ccmake.define.{k}={v}" for k, v in defines.items())]
    pip = run_python("-m", "pip", "install", ROOT, *options)
    log = pip.stdout + pip.stderr
    assert "building for the CPU only, since CUDA's headers were not found" in " ".join(log.split())
    run_python("-c", USE, target, PYTHONPATH=target)


def test_no_header_asks_whether_there_is_cuda():
    """borrow_object.sh reads only the source file."""
    headers = [*ROOT.glob("src/**/*.h"), *ROOT.glob("include/*/*.h"), *ROOT.glob("bindings/*/*.h")]
    assert headers
    assert [path for path in headers if "KEEL_WITH_CUDA" in path.read_text()] == []
