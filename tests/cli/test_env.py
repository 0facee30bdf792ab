"""`torchkeel env`, and `torchkeel.env` behind it."""

import copy
import functools
import json
import platform
import subprocess
from importlib import metadata

import pytest
import torch

from torchkeel import env


@pytest.fixture(scope="module")
def record():
    return env.snapshot()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder of packages."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    only_here = functools.partial(metadata.distributions, path=[str(folder), str(tmp_path)])
    monkeypatch.setattr(metadata, "distributions", only_here)
    return folder


def install(site, name="My_Tool", **origin):
    folder = site / f"{name}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (folder / "direct_url.json").write_text(json.dumps(origin))


def git(folder, *arguments):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def test_snapshot_is_json_with_python_and_every_package(record):
    assert json.loads(json.dumps(record)) == record
    assert record["python"]["version"] == platform.python_version()
    assert record["packages"]["pytest"] == {"version": pytest.__version__}
    assert len(record["packages"]) == len({package.name for package in metadata.distributions()})


def test_editable_install_has_its_folder_commit_and_edits(site, tmp_path):
    source = tmp_path / "my tool"
    source.mkdir()
    (source / "tool.py").write_text("")
    install(site, url=source.as_uri(), dir_info={"editable": True})
    expected = {"version": "1.0", "editable": True, "source": str(source), "commit": None}
    git(tmp_path, "init", "-q")
    git(tmp_path, "commit", "-q", "--allow-empty", "-m", "Of something else")
    assert env.snapshot()["packages"] == {"my-tool": expected}

    git(source, "add", ".")
    git(source, "commit", "-q", "-m", "Start")
    states = []
    for text in "x = 1", "x = 2", "":
        (source / "tool.py").write_text(text)
        states.append(env.snapshot()["packages"]["my-tool"])
    assert states[2] == expected | {"commit": git(source, "rev-parse", "HEAD"), "uncommitted": None}
    assert len({state["uncommitted"] for state in states}) == 3


def test_develop_installs_count_and_broken_ones_do_not(site, tmp_path):
    (tmp_path / "old.egg-info").mkdir()
    (tmp_path / "old.egg-info/PKG-INFO").write_text("Name: old\nVersion: 0.1\n")
    (site / "half-1.0.dist-info").mkdir()
    assert env.snapshot()["packages"] == {
        "old": {"version": "0.1", "editable": True, "source": str(tmp_path), "commit": None}
    }


@pytest.mark.parametrize(
    ("url", "is_git", "source"),
    [
        ("https://me:SECRET@example.com/a/b.git", True, "https://example.com/a/b.git"),
        ("ssh://SECRET@example.com:22/b.git", True, "ssh://example.com:22/b.git"),
        ("https://me:S@SECRET@example.com/b.git", True, "https://example.com/b.git"),
        ("https://me:SECRET/x@example.com/b.git", True, "https://..."),
        ("https://example.com/b.whl?token=SECRET#SECRET", False, "https://example.com/.../b.whl"),
        ("https://example.com/t/SECRET/b.whl", False, "https://example.com/.../b.whl"),
    ],
)
def test_urls_lose_their_credentials(site, url, is_git, source):
    install(site, url=url, **({"vcs_info": {"commit_id": "abc"}} if is_git else {}))
    record = env.snapshot()
    assert record["packages"]["my-tool"]["source"] == source
    assert "SECRET" not in json.dumps(record)


def test_only_listed_variables_are_kept(torchkeel, site, monkeypatch):
    for name in "WANDB_API_KEY", "CUDA_TOKEN", "TORCHKEEL_TOKEN", "PIP_INDEX_URL":
        monkeypatch.setenv(name, "SECRET")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    status, out, _ = torchkeel("env")
    assert status == 0
    assert json.loads(out)["variables"]["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert "SECRET" not in out


def test_settings_that_change_results_show_in_a_diff(site, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "ieee"
    before = env.snapshot()
    matmul.fp32_precision = "tf32"
    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.float32))
    torch.set_default_dtype(torch.float64)
    assert env.diff(before, env.snapshot()) == [
        ("settings.default_dtype", "torch.float32", "torch.float64"),
        ("settings.cuda_matmul_fp32_precision", "ieee", "tf32"),
    ]


def test_diff_shows_what_was_added_removed_and_changed(torchkeel, record, tmp_path):
    before, after = copy.deepcopy(record), copy.deepcopy(record)
    before["packages"] = {"gone": {"version": "1\N{NO-BREAK SPACE}"}, "kept": {"version": "2"}}
    after["packages"] = {"kept": {"version": "[3]"}}
    before["gpus"]["devices"], after["gpus"]["devices"] = [], [{"name": "H100"}]
    before["variables"], after["variables"] = {}, {"CUDA_VISIBLE_DEVICES": ""}
    files = tmp_path / "a.json", tmp_path / "b.json"
    for file, content in zip(files, (before, after), strict=True):
        file.write_text(json.dumps(content))

    status, out, _ = torchkeel("env", "diff", *files)
    assert status == 0
    assert [" ".join(line.split()) for line in out.strip().splitlines()[2:]] == [
        "gpus.devices.0 - name H100",
        'variables.CUDA_VISIBLE_DEVICES - ""',
        r'packages.gone version "1\u00a0" -',
        "packages.kept.version 2 [3]",
    ]
    for arguments in ("--json", "diff", *files), ("diff", *files, "--json"):
        last = json.loads(torchkeel("env", *arguments).out)["changes"][-1]
        assert last == {"key": "packages.kept.version", "before": "2", "after": "[3]"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_snapshot_saved_again_by_an_editor_still_reads(torchkeel, record, tmp_path, encoding):
    record = record | {"variables": {"TORCHKEEL_NVJPEG_LIBRARY": "/home/zoë/lib.so"}}
    first, again = tmp_path / "first.json", tmp_path / "again.json"
    first.write_text(json.dumps(record))
    text = json.dumps(record, indent="\t", sort_keys=True, ensure_ascii=False)
    again.write_text(text + "\n\n", encoding=encoding, newline="\r\n")
    assert torchkeel("env", "diff", first, again) == (0, "Nothing changed.\n", "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file or directory"),
        (b"\r\n", "it is empty"),
        (b'{\n"python": {"ver', "it is not valid JSON: Unterminated string starting at: line 2"),
        (b"\x89PNG\r\n\x1a\n", "it is not JSON text: 'utf-8' codec can't decode byte 0x89"),
        (b"[1]", "it is not a snapshot from `torchkeel env`"),
        (b'{"torchkeel_snapshot": 2}', "its format is 2, and this torchkeel reads format 1"),
        (b'{"torchkeel_snapshot": 1}', "its section 'python' is missing"),
    ],
)
def test_bad_file_is_named_with_the_cause(torchkeel, record, tmp_path, content, cause):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    good.write_text(json.dumps(record))
    if content is not None:
        bad.write_bytes(content)
    status, out, err = torchkeel("env", "diff", good, bad)
    assert (status, out) == (2, "")
    assert err.startswith(f"torchkeel env: cannot read {bad}: {cause}")
