import pytest

pytest.importorskip("transformers")

from torchkeel.bench.models import Models, suites
from torchkeel.integrations import _transformers_mask

pytestmark = pytest.mark.any_torch

SMALL = {"layers": 1, "heads": 1, "vocabulary": 64, "tokens": 64, "new_tokens": 2}


@pytest.mark.usefixtures("same_process")
def test_every_model_is_checked_and_timed_beside_sdpa(tables_and_json, device):
    options = [x for name, size in SMALL.items() for x in (f"--{name.replace('_', '-')}", size)]
    options += ["--images", 1, "--repeats", 1, "--device", device]
    out, report = tables_and_json("bench", "models", *options)

    suites_run = [row["suite"] for row in report["rows"]]
    assert suites_run == [*["train"] * 4, "sparse-block", *["experts"] * 6, *["generate"] * 2]
    for row in report["rows"]:
        times = {name: entry["milliseconds"] for name, entry in row["contenders"].items()}
        ratios = {"sparse": times["ours"] / times["sparse"]} if "sparse" in times else {}
        if peers := [times[name] for name in times if name.startswith("sdpa")]:
            ratios["sdpa"] = min(peers) / times["ours"]
        assert row["speedup"] == pytest.approx(ratios)
        assert all(f"{ratio:.2f}x" in out for ratio in ratios.values())
        if row["suite"] == "experts":
            assert 0 < row["contenders"]["sparse"]["relative_error"] < 0.08
        else:
            assert all(0 < x["share_of_tolerance"] <= 1 for x in row["contenders"].values())


@pytest.mark.parametrize("suite", ["train", "generate"])
def test_attention_that_ignores_its_mask_earns_no_ratio(measured, monkeypatch, suite):
    monkeypatch.setattr(_transformers_mask, "trace", lambda *_: ("", []))
    found = suites(Models("cpu", images=(), **SMALL))[suite]
    result = measured(found._replace(cases=found.cases[1:2]))
    ((name, entries),) = result.rows.items()
    assert entries["ours"]["problem"].startswith("wrong")
    assert result.speedup(name)["sdpa"] is None
