"""The `device` fixture, the `gpu` marker, sharing of the GPU and a private kernel cache."""

import fcntl
import functools
import os
import re
import tempfile

import pytest
import torch

from torchkeel import _native

GPU_TEST = re.compile(r"mark\.gpu\b|def test_\w+\([^)]*\bdevice\b")


@functools.cache
def why_no_gpu():
    if not _native.build_info().with_cuda:
        return "torchkeel was built for the CPU only"
    if not torch.cuda.is_available():
        return "there is no GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"{torch.cuda.get_device_name()} is older than Ampere"
    return None


def pytest_configure(config):
    # Set before xdist starts its workers, so that they share what they compile.
    if "TORCHKEEL_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="torchkeel-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["TORCHKEEL_CACHE_DIR"] = folder.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    """Where a GPU is required, a GPU test fails if it skips or xfails, whatever the reason."""
    report = yield
    required = os.environ.get("TORCHKEEL_REQUIRE_GPU") == "1"
    if required and report.skipped and item.get_closest_marker("gpu"):
        expected_failure = vars(report).pop("wasxfail", None)
        reason = report.longrepr[2] if expected_failure is None else f"xfail: {expected_failure}"
        report.outcome, report.longrepr = "failed", f"TORCHKEEL_REQUIRE_GPU is set. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A module that skips on import has no tests to mark, so one stands for its GPU tests."""
    report = yield
    if report.skipped and collector.path.is_file() and GPU_TEST.search(collector.path.read_text()):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        stand_in = pytest.Function.from_parent(
            collector, name="gpu_tests", callobj=lambda: pytest.skip(reason)
        )
        stand_in.add_marker("gpu")
        return pytest.CollectReport(collector.nodeid, "passed", None, [stand_in])
    return report


@pytest.fixture(autouse=True)
def _take_turns_on_the_gpu(request, tmp_path_factory):
    """Workers share the GPU, but leave it to a test that is marked `alone`."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    folder = tmp_path_factory.getbasetemp().parent  # The same for every worker.
    with open(folder / "queue.lock", "w") as queue, open(folder / "gpu.lock", "w") as gpu:
        fcntl.flock(queue, fcntl.LOCK_EX)  # Or newcomers would overtake the test that waits.
        is_alone = request.node.get_closest_marker("alone")
        fcntl.flock(gpu, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
        fcntl.flock(gpu, fcntl.LOCK_UN)  # Closing is not enough if a forked child lives on.


@pytest.fixture
def return_gpu_memory():
    """For tests with large tensors, since other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def gpu_backend():
    """The name of the back end that serves this GPU."""
    forced = os.environ.get("TORCHKEEL_BACKEND") in ("sm80", "sm89")
    return "sm90" if torch.cuda.get_device_capability() == (9, 0) and not forced else "sm80"


# Session scope lets Hypothesis tests and module-scoped fixtures take it.
@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
