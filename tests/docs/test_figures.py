import copy
import json
import re
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib")
from made_up_run import RATIO, made_up_family, made_up_run

from torchkeel.bench.race import entry

pytestmark = pytest.mark.any_torch

ROOT = Path(__file__).parents[2]
PAGES = "README.md", "docs/benchmarks/results.md"
STORED = "docs/benchmarks/results.json"


@pytest.fixture(scope="module")
def whole_run():
    return made_up_run()


@pytest.fixture
def rewrite(tmp_path, monkeypatch):
    """Runs the tool on a copy of the docs, and gives its exit status."""
    (tmp_path / "docs/benchmarks").mkdir(parents=True)
    for page in (*PAGES, STORED):
        shutil.copy(ROOT / page, tmp_path / page)

    def run(report, *options):
        (tmp_path / "run.json").write_text(json.dumps(report))
        arguments = [str(tmp_path / "run.json"), "--root", str(tmp_path), *options]
        monkeypatch.setattr("sys.argv", ["", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / "tools/figures"), run_name="__main__")
        return stop.value.code

    return run


def blocks(root):
    text = "".join((root / page).read_text(encoding="utf-8") for page in PAGES)
    return dict(re.findall(r"<!-- figures: (\S+) -->(.*?)<!-- end -->", text, re.DOTALL))


def changed(root):
    before, after = blocks(ROOT), blocks(root)
    return {name for name in before if after[name] != before[name]}


def headline(root):
    rows = (line.strip("| ").split(" | ") for line in blocks(root)["headline"].splitlines())
    return {name: cells for name, *cells in rows}


def test_every_figure_comes_from_the_report(rewrite, whole_run, tmp_path):
    assert rewrite(whole_run) == 0
    after = blocks(tmp_path)
    assert changed(tmp_path) == after.keys()
    ratios = re.findall(r"([\d.]+)\N{MULTIPLICATION SIGN}", "".join(after.values()))
    assert set(map(float, ratios)) == {RATIO}

    chart = "".join(ElementTree.parse(tmp_path / "docs/benchmarks/speed.svg").getroot().itertext())
    assert chart.count(f"{RATIO:.2f}") == after["headline"].count(f"{RATIO:.2f}") > 0
    assert "do not include" not in after["headline"]
    assert "private" not in (tmp_path / "docs/benchmarks/results.json").read_text()


def test_failed_parts_keep_their_figures_and_the_page_says_so(rewrite, whole_run, tmp_path):
    run = copy.deepcopy(whole_run)
    run["parts"]["topology"]["report"] = None
    run["parts"]["jpeg"]["report"]["rows"][0]["contenders"]["gpu"]["problem"] = "wrong"
    run["parts"]["attention"]["report"]["suites"]["flex"]["rows"][3]["ours"]["problem"] = "wrong"
    assert rewrite(run) == 1
    assert blocks(ROOT).keys() - changed(tmp_path) == {"jpeg", "attention-flex", "topology"}
    assert "from an earlier one: attention-flex; jpeg; topology" in " ".join(
        blocks(tmp_path)["run"].split()
    )
    for line in "16 modifications with block masks", "256 JPEG photographs":
        assert headline(tmp_path)[line] == headline(ROOT)[line]


def test_peer_that_cannot_run_and_case_that_we_refuse_have_no_figure(rewrite, whole_run, tmp_path):
    run = copy.deepcopy(whole_run)
    suites = run["parts"]["attention"]["report"]["suites"]
    suites["captures"]["rows"][-1] |= {
        "peers": {"flex": entry(problem="no kernel")},
        "speedup": None,
    }
    suites["widths"]["rows"][-1]["ours"] = entry(refused="too wide")
    assert rewrite(run) == 0
    assert "| 1.00 / 2.00 | none | | none |" in blocks(tmp_path)["attention-captures"]
    assert "8192 | refused | none / none |" in blocks(tmp_path)["attention-widths"]


def test_headline_is_against_the_fastest_right_peer_and_says_where_we_lose(
    rewrite, whole_run, tmp_path
):
    run = copy.deepcopy(whole_run)
    first, second = run["parts"]["attention"]["report"]["suites"]["packed"]["rows"]
    first["peers"]["FA4"] |= {"forward_ms": 0.25, "backward_ms": 1.5}
    second["peers"]["torch"] |= {"forward_ms": 0.01, "problem": "wrong"}
    rewrite(run)
    lines = [headline(tmp_path)[f"Packed sequences, {each}"] for each in ("forward", "backward")]
    assert [" | ".join(cells[1:]).replace("\N{MULTIPLICATION SIGN}", "x") for cells in lines] == [
        "0.87x | **overall**, and in 1 of 2 cases, down to 0.25x",
        "1.50x | in 1 of 2 cases, down to 0.75x",
    ]
    assert lines[0][0] == "the faster of FlashAttention-4 and torch's `varlen_attn`"


def test_merged_run_changes_only_its_suites_and_has_its_own_date_and_hardware(rewrite, tmp_path):
    later = made_up_family("attention", "--suite", "packed", "flex") | {"date": "2099-01-02"}
    for _ in range(2):
        assert rewrite(later, "--merge") == 0
    assert changed(tmp_path) == {"run", "headline", "attention-packed", "attention-flex"}
    said = " ".join(blocks(tmp_path)["run"].split())
    assert re.search("2099-01-02 gave `packed` and `flex` of attention.* one Made-up GPU", said)
    before, after = (json.loads((root / STORED).read_text()) for root in (ROOT, tmp_path))
    assert after.pop("later_runs")[:-1] == before.pop("later_runs", [])
    assert after == before


def test_merged_run_of_models_is_not_taken_for_one_of_jpeg(rewrite, tmp_path):
    assert rewrite(made_up_family("models"), "--merge") == 0
    assert list(json.loads((tmp_path / STORED).read_text())["later_runs"][-1]["parts"]) == [
        "models"
    ]


def test_suite_that_fails_in_a_merged_run_keeps_its_figures(rewrite, tmp_path):
    later = made_up_family("attention", "--suite", "flex")
    later["suites"]["flex"]["rows"][0]["ours"]["problem"] = "wrong"
    assert rewrite(later, "--merge") == 1
    assert changed(tmp_path) == {"run"}
    assert "failed or refused a case of `flex`" in " ".join(blocks(tmp_path)["run"].split())


@pytest.mark.parametrize(
    "words", ["attention --length 512", "attention --workload causal", "rnn --row cudnn"]
)
def test_run_with_other_sizes_or_fewer_cases_is_not_merged(rewrite, tmp_path, words):
    assert rewrite(made_up_family(*words.split()), "--merge") == 2
    assert not changed(tmp_path)


@pytest.mark.parametrize(
    "report", [[], {"suites": {}, "device": "cuda"}, {"parts": {}, "device": "cpu"}], ids=str
)
def test_other_reports_change_nothing(rewrite, report, tmp_path):
    assert rewrite(report) == 2
    assert blocks(tmp_path) == blocks(ROOT)


def test_published_figures_are_those_of_the_published_report(rewrite, tmp_path):
    rewrite(json.loads((ROOT / STORED).read_text()))
    assert blocks(tmp_path) == blocks(ROOT)
