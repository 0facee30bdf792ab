"""`torchkeel cache`, the switch that forbids compiling, and what the doctor says of both."""

import json
import os
import shutil
import stat
import time

import pytest
import torch

from torchkeel import _native, attention, cache, env
from torchkeel.cache import _common_calls
from torchkeel.doctor import _finding, _installation

pytestmark = pytest.mark.skipif(not _native.build_info().with_cuda, reason="has no cache")


def compile_kernel(name):
    text = f'extern "C" __global__ void {name}() {{}}'
    _native.call(_native.ops._compile_kernel, name, text, "sm_80")


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    """A cache with the kernels `first` and `second`."""
    path = tmp_path_factory.mktemp("seed") / os.fsdecode(b"caf\xc3\xa9 \xff")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHKEEL_CACHE_DIR", str(path))
        try:
            compile_kernel("first")
        except RuntimeError as error:
            if "need NVRTC" not in str(error):
                raise
            pytest.skip("this torch has no NVRTC")
        compile_kernel("second")
    return path


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def filled(seed, empty):
    return shutil.copytree(seed, empty)


@pytest.fixture
def report(torchkeel):
    def run(*arguments):
        status, out, err = torchkeel("cache", "--json", *arguments)
        assert status == 0, err
        return json.loads(out)

    return run


def path_of(kernel):
    return next(cache.folder() / entry.file for entry in cache.entries() if entry.kernel == kernel)


def states(rows):
    return sorted((row["kernel"], row["state"]) for row in rows)


@pytest.mark.parametrize("command", [[], ["list"], ["clear"], ["share"]], ids=str)
def test_missing_cache_is_empty_and_is_not_created(torchkeel, empty, command):
    status, out, _ = torchkeel("cache", *command)
    assert status == 0
    assert out.startswith(f"{empty}: 0 kernel(s)")
    assert not empty.exists()


def test_list_describes_each_entry(torchkeel, report, filled):
    os.utime(path_of("first"), (0, 86400))
    listing = report("list")
    assert listing["folder"] == str(filled)
    assert listing["bytes"] == sum(path.stat().st_size for path in filled.iterdir())
    second, first = listing["entries"]
    assert (first["kernel"], first["architecture"], first["state"]) == ("first", "sm_80", "ready")
    assert first["compiler"].startswith("NVRTC 1")
    assert first["last_used"] == 86400
    assert second["last_used"] == pytest.approx(time.time(), abs=3600)
    assert second["file"] in torchkeel("cache").out


def test_clear_takes_the_unusable_or_all_but_never_the_users_files(report, filled):
    first = path_of("first")
    first.chmod(0o666)
    (filled / f"{first.name}.a1B2c3").write_text("half an entry")
    (filled / f"{'0' * 16}.kernel").write_text("noise")
    (filled / "notes.kernel").write_text("mine")
    unusable = [("", "damaged"), ("", "unfinished"), ("first", "untrusted")]
    assert states(report("clear", "--unusable")["removed"]) == unusable
    assert states(report("clear")["removed"]) == [("second", "ready")]
    assert [path.name for path in filled.iterdir()] == ["notes.kernel"]


def test_share_lets_others_read_and_not_write(report, filled):
    report("share")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (filled, *filled.iterdir())]
    assert modes == [0o755, 0o644, 0o644]


def test_fill_runs_a_command_that_may_compile(report, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHKEEL_CACHE_DIR", "relative")
    monkeypatch.setenv("TORCHKEEL_NO_COMPILE", "1")
    script = 'cd / && [ "$TORCHKEEL_NO_COMPILE" = 0 ] && cp -rT "$0" "$TORCHKEEL_CACHE_DIR"'
    command = "fill", "--", "sh", "-c", script, seed
    assert states(report(*command)["added"]) == [("first", "ready"), ("second", "ready")]
    assert report(*command)["added"] == []


def test_fill_from_another_cache_needs_no_gpu_and_never_takes_its_code(
    report, seed, empty, tmp_path, monkeypatch
):
    source = shutil.copytree(seed, tmp_path / seed.name)
    for path in source.iterdir():
        path.chmod(0o666)
    monkeypatch.setenv("TORCHKEEL_NO_COMPILE", "1")
    before = _native.jit_statistics().compiles
    assert len(report("fill", "--from", source)["added"]) == 2
    assert _native.jit_statistics().compiles == before + 2
    compile_kernel("first")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 1, "PyTorch sees no NVIDIA GPU"),
        ("--family vision", 2, "invalid choice"),
        ("--family rnn -- true", 2, "give only one of"),
        ("--from no/such", 2, "no/such has no readable kernel from this build"),
        ("-- no-such-program", 2, "No such file or directory: 'no-such-program'"),
        ("-- false", 1, "returned non-zero exit status 1"),
    ],
)
def test_fill_that_cannot_work_says_why(torchkeel, empty, monkeypatch, arguments, status, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = torchkeel("cache", "fill", *arguments.split())
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_fill_refuses_a_folder_that_would_keep_nothing(torchkeel, empty):
    empty.touch()
    status, _, err = torchkeel("cache", "fill", "true")
    assert status == 1
    assert "cannot be written (Not a directory)" in err


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", cache.FAMILIES)
def test_common_calls_reach_the_kernels(family, monkeypatch):
    monkeypatch.setattr(_common_calls, "_TOKENS", (1,))
    one_of_each_kind = {}
    for call in _common_calls.calls_of(family):
        one_of_each_kind.setdefault(getattr(call, "func", call), call)
    for call in one_of_each_kind.values():
        with Recorder() as recorder:
            call("cpu")
        assert any(name.startswith("torchkeel.") for name in recorder.names)


@pytest.mark.gpu
def test_fill_compiles_a_familys_common_kernels(report, empty):
    added = report("fill", "--family", "image")["added"]
    assert len(added) >= 5  # The decoder, and a resize for each dtype.
    assert {row["state"] for row in added} == {"ready"}


@pytest.mark.gpu
def test_forbidden_compile_names_the_kernel_and_leaves_the_others_usable(monkeypatch):
    x = torch.randn(1, 2, 128, 64, dtype=torch.bfloat16, device="cuda")
    expected = attention.flex_attention(x, x, x)
    monkeypatch.setenv("TORCHKEEL_NO_COMPILE", "1")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"compiling keel_attention.*torchkeel cache fill"):
            attention.flex_attention(x, x, x, lambda score, b, h, q, k: score.sin() * 0.8125)
    assert torch.equal(attention.flex_attention(x, x, x), expected)


def test_doctor_warns_of_entries_that_others_can_write(filled):
    path_of("first").chmod(0o666)
    [finding] = _installation.check_kernel_cache()
    assert finding.status == "warning"
    assert "1 kernel(s), 0.0 MiB. 1 more cannot be read, or another user" in finding.summary


def test_doctor_and_env_know_the_switch(filled, monkeypatch):
    def status():
        return next(_installation.check_kernel_cache()).status

    monkeypatch.setattr(_installation, "why_not_writable", lambda: "it is read-only")
    assert status() == "warning"
    monkeypatch.setenv("TORCHKEEL_NO_COMPILE", "1")
    assert status() == "ok"
    [refused] = _finding.guarded("rnn", compile_kernel, "third")
    assert refused[1:3] == ("warning", "not checked, since compiling is forbidden")
    cache.clear()
    assert status() == "warning"
    monkeypatch.setenv("TORCHKEEL_NO_COMPILE", "yes")
    assert status() == "fault"
    assert {"TORCHKEEL_BACKEND", "TORCHKEEL_NO_COMPILE"} <= set(env.VARIABLES)
