import io
import json

import pytest
import torch
from PIL import Image

from torchkeel.bench.jpeg import contenders, driver, pictures, race
from torchkeel.bench.jpeg.contenders import Contender
from torchkeel.bench.jpeg.race import Case, Entry
from torchkeel.bench.jpeg.settings import CASES, Settings
from torchkeel.bench.worker import Crew
from torchkeel.cli.bench.jpeg import render
from torchkeel.image import decode_jpeg

pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torchvision")


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(["photos/a.jpg", "photos/deep/b.JPEG", "large/c.jpg", "d.jpg"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(pictures.generate(80 + seed, 72, seed))
    return tmp_path


def test_every_case_is_checked_and_timed(torchkeel, folder, device):
    outcome = torchkeel(
        "bench", "jpeg", folder, "--device", device, "--batch", 5, "--repeats", 1, "--json"
    )
    assert outcome.status == 0, outcome.out
    rows = {row["case"]: row for row in json.loads(outcome.out)["rows"]}
    assert tuple(rows) == CASES
    assert [row["distinct_files"] for row in rows.values()] == [2, 2, 1, 2, 2]
    assert [row["batch"] for row in rows.values()] == [5, 5, 8, 1, 5]
    assert rows["two-cores"]["threads"] == 2
    assert set(rows["two-cores"]["speedup"]) == {"torchvision_threads", "torchvision_list"}
    for row in rows.values():
        assert all(ratio > 0 for ratio in row["speedup"].values())
    ours = rows["photos"]["contenders"]["gpu" if device == "cuda" else "cpu"]
    assert (ours["equal_images"], ours["backends"]) == (5, {device: 5})


@pytest.mark.usefixtures("same_process")
def test_gpu_report_shows_ratios_and_falls_back_to_the_cpu(monkeypatch, folder, shown):
    for name, stand_in in (
        ("gpu", "cpu"),
        ("nvjpeg", "cpu"),
        ("torchvision_gpu", "torchvision_list"),
    ):
        monkeypatch.setitem(contenders.CONTENDERS, name, contenders.CONTENDERS[stand_in])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    report = driver.run(Settings("cuda", folder, batch=3, repeats=1), Crew(1, print))
    assert ["torchvision_gpu" in row["speedup"] for row in report["rows"]] == [True] * 4 + [False]
    text = shown(render, report)
    assert f"{report['rows'][0]['speedup']['torchvision_gpu']:.2f}x" in text
    assert "large, gpu: 8 of the images went to the CPU" in text


@pytest.mark.parametrize(
    ("spoil", "is_exact", "is_wrong"),
    [
        (lambda image: image ^ 1, True, True),
        (lambda image: image ^ 1, False, False),
        (lambda image: image.flip(0), False, True),
        (lambda image: image[:1], False, True),
    ],
)
def test_wrong_pixels_are_not_timed(monkeypatch, spoil, is_exact, is_wrong):
    contender = Contender(lambda files: [*map(spoil, decode_jpeg(files))], "cpu", is_exact)
    monkeypatch.setitem(contenders.CONTENDERS, "cpu", lambda: contender)
    case = Case([pictures.generate(64, 64, 0)], 2, 2, torch.get_num_threads())
    entries = race.race(case, ["cpu", "torchvision_list"], repeats=1)
    assert (entries["cpu"].problem or "").startswith("wrong: image 0") == is_wrong
    assert (
        driver.make_row("photos", case, entries)["speedup"]["torchvision_list"] is None
    ) == is_wrong


def test_ratio_is_the_peers_time_over_ours_on_the_same_device():
    times = {"gpu": 2, "torchvision_gpu": 7, "cpu": 10, "torchvision_list": 20}
    row = driver.make_row("photos", Case([b""], 1, 1, 1), {k: Entry(v) for k, v in times.items()})
    assert row["speedup"] == {"torchvision_gpu": 3.5, "torchvision_list": 2}


def test_any_folder_is_sorted_by_size_and_bad_files_are_skipped(monkeypatch, tmp_path):
    monkeypatch.setattr(pictures, "LARGE_PIXELS", 1000)
    small, large = pictures.generate(20, 20, 0), pictures.generate(40, 40, 0)
    for name, file in {"a": small, "b": large, "c": small[:-50], "d": b"junk"}.items():
        (tmp_path / f"{name}.jpg").write_bytes(file)
    (tmp_path / "folder.jpg").mkdir()
    notes = []
    found = pictures.Pictures(tmp_path, 256, notes.append)
    assert (found.photos, found.large(8)) == ([small], [large])
    assert notes == ["photos: skipped 3 files that are not sound 8-bit JPEG"]


def test_files_saved_again_keep_their_tables_and_have_full_chroma():
    file = pictures.generate(32, 32, 0)
    before, after = (Image.open(io.BytesIO(f)) for f in (file, pictures.without_subsampling(file)))
    assert after.quantization == before.quantization
    assert (before.layer[0][1:3], after.layer[0][1:3]) == ((2, 2), (1, 1))


@pytest.mark.usefixtures("same_process")
def test_pictures_are_generated_without_a_folder(torchkeel):
    arguments = "--device cpu --case photos --batch 2 --repeats 1 --no-peers"
    outcome = torchkeel("bench", "jpeg", *arguments.split())
    assert outcome.status == 0
    assert "Generated pictures" in outcome.out
    assert "torchvision" not in outcome.out


@pytest.mark.usefixtures("same_process")
def test_folder_without_pictures_is_a_clear_error(torchkeel, tmp_path):
    for path, message in (tmp_path, "has no JPEG file"), (tmp_path / "no", "there is no folder"):
        outcome = torchkeel("bench", "jpeg", path, "--device", "cpu")
        assert outcome.status != 0
        assert message in outcome.err
