import copy
import json
import re
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib")
from made_up_run import RATIO, made_up_run

pytestmark = pytest.mark.any_torch

ROOT = Path(__file__).parents[2]
PAGES = "README.md", "docs/benchmarks.md"


@pytest.fixture(scope="module")
def whole_run():
    return made_up_run()


@pytest.fixture
def rewrite(tmp_path, monkeypatch):
    """Runs the tool on a copy of the docs, and gives its exit status."""
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)

    def run(report):
        (tmp_path / "run.json").write_text(json.dumps(report))
        monkeypatch.setattr("sys.argv", ["", str(tmp_path / "run.json"), "--root", str(tmp_path)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / "tools/figures"), run_name="__main__")
        return stop.value.code

    return run


def blocks(root):
    text = "".join((root / page).read_text(encoding="utf-8") for page in PAGES)
    return dict(re.findall(r"<!-- figures: (\S+) -->(.*?)<!-- end -->", text, re.DOTALL))


def test_every_figure_comes_from_the_report(rewrite, whole_run, tmp_path):
    assert rewrite(whole_run) == 0
    before, after = blocks(ROOT), blocks(tmp_path)
    assert [name for name in before if after[name] == before[name]] == []
    ratios = re.findall(r"([\d.]+)\N{MULTIPLICATION SIGN}", "".join(after.values()))
    assert set(map(float, ratios)) == {RATIO}

    chart = "".join(ElementTree.parse(tmp_path / "docs/speed.svg").getroot().itertext())
    assert chart.count(f"{RATIO:.2f}") == after["headline"].count(f"{RATIO:.2f}") > 0
    assert "private" not in (tmp_path / "docs/benchmarks.json").read_text()


def test_failed_parts_keep_their_figures_and_the_page_says_so(rewrite, whole_run, tmp_path):
    run = copy.deepcopy(whole_run)
    run["parts"]["jpeg"]["report"] = None
    run["parts"]["attention"]["report"]["suites"]["flex"]["rows"][3]["ours"]["problem"] = "wrong"
    assert rewrite(run) == 1
    before, after = blocks(ROOT), blocks(tmp_path)
    assert {name for name in before if after[name] == before[name]} == {"jpeg", "attention-flex"}
    assert "from an earlier one: attention-flex; jpeg" in " ".join(after["run"].split())
    rows = zip(before["headline"].splitlines(), after["headline"].splitlines(), strict=True)
    assert sum(old == new for old, new in list(rows)[3:]) == 2


def test_peer_that_cannot_run_has_no_figure(rewrite, whole_run, tmp_path):
    run = copy.deepcopy(whole_run)
    row = run["parts"]["attention"]["report"]["suites"]["captures"]["rows"][-1]
    row["peer"] |= {"forward_ms": None, "backward_ms": None, "problem": "no kernel"}
    row["speedup"] = None
    assert rewrite(run) == 0
    assert "| 1.00 / 2.00 | none | none |" in blocks(tmp_path)["attention-captures"]


@pytest.mark.parametrize("report", [[], {"suites": {}}, {"parts": {}, "device": "cpu"}], ids=str)
def test_other_reports_change_nothing(rewrite, report, tmp_path):
    assert rewrite(report) == 2
    assert blocks(tmp_path) == blocks(ROOT)


def test_published_figures_are_those_of_the_published_report(rewrite, tmp_path):
    if not (report := ROOT / "docs/benchmarks.json").exists():
        pytest.skip("no report is published")
    rewrite(json.loads(report.read_text()))
    assert blocks(tmp_path) == blocks(ROOT)
