"""No GPU test can be lost: one marker selects and skips them, and a skip can be made a failure."""

import re
from pathlib import Path

import pytest
from processes import run_python

import torchkeel

TESTS = Path(__file__).parents[1]

SUITE = {
    "test_ways_to_skip.py": """
import pytest

def test_runs(device): pass
def test_skips_itself(device): pytest.skip("no data")
def test_lacks_a_package(device): pytest.importorskip("no_such_package")

@pytest.mark.skipif(True, reason="never")
def test_marked_to_skip(device): pass

@pytest.mark.xfail(run=False)
def test_never_run(device): pass

@pytest.fixture
def data(): pytest.skip("no data")

@pytest.mark.gpu
def test_fixture_skips(data): pass
""",
    "test_gpu_module.py": """
import pytest
pytest.importorskip("no_such_package")
def test_never_collected(tmp_path, device): pass
""",
    "test_cpu_module.py": """
import pytest
pytest.importorskip("no_such_package")
def test_never_collected(): pass
""",
}

# All the runs share one process, which saves importing torch again.
SCRIPT = """
import os, pytest

for gpu, required, selection in RUNS:
    os.environ["WHY_NO_GPU"] = "" if gpu else "there is no GPU"
    os.environ["TORCHKEEL_REQUIRE_GPU"] = required
    pytest.main(["-q", "--tb=no", "-rN", "-o", "markers=gpu", "-m", selection])
"""


@pytest.mark.any_torch
def test_every_skip_of_a_gpu_test_fails_if_and_only_if_a_gpu_is_required(tmp_path, monkeypatch):
    # The one skip that always remains is the CPU module's.
    summaries = {
        (False, "0", "gpu"): "7 skipped, 1 xfailed",
        (False, "1", "gpu"): "1 skipped, 7 errors",
        (True, "0", "gpu"): "1 passed, 6 skipped, 1 xfailed",
        (True, "1", "gpu"): "3 failed, 1 passed, 1 skipped, 3 errors",
        (True, "1", "not gpu"): "1 passed, 4 skipped, 1 xfailed",
    }
    conftest = (TESTS / "conftest.py").read_text() + 'why_no_gpu = lambda: os.environ["WHY_NO_GPU"]'
    for name, text in (SUITE | {"conftest.py": conftest}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(Path(torchkeel.__file__).parents[1]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    script = SCRIPT.replace("RUNS", str(list(summaries)))
    out = run_python("-c", script, cwd=tmp_path).stdout
    found = re.findall(r"^(\d.*) in [\d.]+s", re.sub(r", \d+ deselected", "", out), re.MULTILINE)
    assert found == list(summaries.values())


def test_only_the_marker_asks_whether_there_is_a_gpu():
    """A test that asked for itself would skip on the CPU, and `-m gpu` would not select it."""
    question = re.compile(r"(skip\w*\(|if )[^\n]*cuda\.(is_available|device_count)\(")
    asking = [path for path in TESTS.rglob("*.py") if question.search(path.read_text())]
    assert asking == [TESTS / "conftest.py"]
