"""tools/gpu_tests.py, in a made-up checkout on a made-up GPU."""

import importlib
import json
from pathlib import Path

import pytest
from processes import run_python

from torchkeel import _native

TOOL = Path(__file__).parents[2] / "tools/gpu_tests.py"
SCRIPT = """
import sys, gpu_tests
gpu_tests.machine = lambda: {"gpu": "Made-up GPU"}
print("status", gpu_tests.main(sys.argv[1:]))
"""
TESTS = """
import os, pytest

@pytest.mark.gpu
def test_right(): assert os.environ["TORCHKEEL_REQUIRE_GPU"] == "1"

@pytest.mark.gpu
def test_moody(): assert not os.path.exists("broken")

def test_for_the_cpu(): assert False
"""

pytestmark = pytest.mark.any_torch


@pytest.fixture
def checkout(tmp_path):
    files = {"src/a/kernel.cuh": "kernel", "src/a/cpu/loop.cpp": "loop", "src/a/plan.cpp": "plan"}
    files |= {"tools/gpu_tests.py": TOOL.read_text(), "tests/test_kernels.py": TESTS}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def tool(checkout):
    def run(*arguments, **variables):
        variables = {"TORCHKEEL_BACKEND": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
        variables["PYTHONPATH"] = checkout / "tools"
        *_, line, status = run_python(
            "-c", SCRIPT, *arguments, cwd=checkout, **variables
        ).stdout.splitlines()
        return int(status.removeprefix("status")), line

    return run


def test_a_record_is_current_until_code_for_the_gpu_changes(tool, checkout):
    current = 0, "GPU tests: the record is current: 2 passed on Made-up GPU."
    assert "NOT CURRENT, no record" in tool("status")[1]
    assert tool("run") == current
    (checkout / "src/a/cpu/loop.cpp").write_text("another loop")
    assert tool("status") == current
    for name in "kernel.cuh", "plan.cpp":
        (checkout / "src/a" / name).write_text("changed")
        assert "NOT CURRENT, the kernel sources have changed" in tool("status")[1]
        assert tool("run") == current


def test_a_failure_stays_in_the_record_until_the_same_tests_pass(tool, checkout):
    (checkout / "broken").touch()
    assert tool("run")[0] == 1
    _, line = tool("run", "-k", "right", TORCHKEEL_BACKEND="sm80")
    assert "FAILED, 1 passed, 1 failed on Made-up GPU; 1 passed (a selection) on" in line
    assert line.endswith("as sm80.")
    (checkout / "broken").unlink()
    assert "FAILED" not in tool("run")[1]


def test_a_record_goes_where_it_is_told_and_only_if_tests_ran(tool, checkout):
    record = checkout / "out/record.json"
    assert tool("run", "--record", record, "-k", "nothing")[0] != 0
    assert not record.exists()
    tool("run", "--record", record)
    assert [run["passed"] for run in json.loads(record.read_text())["runs"]] == [2]
    assert not (checkout / "tests/gpu_record.json").exists()


@pytest.mark.skipif(not _native.build_info().with_cuda, reason="built for the CPU only")
def test_a_binary_of_other_kernels_is_refused(monkeypatch, checkout):
    monkeypatch.syspath_prepend(TOOL.parent)
    gpu_tests = importlib.import_module("gpu_tests")
    gpu_tests.require_built_in(_native.LIBRARY_PATH)
    monkeypatch.setattr(gpu_tests, "ROOT", checkout)
    (checkout / "src/a/kernel.cuh").write_text("a kernel that was never built")
    with pytest.raises(SystemExit, match=r"was not built from this src/a/kernel\.cuh"):
        gpu_tests.require_built_in(_native.LIBRARY_PATH)
