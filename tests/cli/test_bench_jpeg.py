import io
import json
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from torchkeel.bench.case import Contender
from torchkeel.bench.jpeg import DECODING, contenders, loading, pictures, suites
from torchkeel.bench.jpeg.contenders import Load
from torchkeel.image import decode_jpeg

pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torchvision")


def generate(width, height, seed):
    return pictures.save(pictures.noise(width, height, seed))


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(["photos/a.jpg", "photos/deep/b.JPEG", "large/c.jpg", "d.jpg"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(generate(80 + seed, 72, seed))
    return tmp_path


def test_every_decoding_case_is_checked_and_timed(torchkeel, folder, device):
    options = "--case", *DECODING, "--batch", 5, "--repeats", 1, "--json"
    outcome = torchkeel("bench", "jpeg", folder, "--device", device, *options)
    assert outcome.status == 0, outcome.out
    rows = {row["case"]: row for row in json.loads(outcome.out)["rows"]}
    assert tuple(rows) == DECODING
    assert [row["distinct_files"] for row in rows.values()] == [2, 2, 1, 2, 2]
    assert [row["batch"] for row in rows.values()] == [5, 5, 8, 1, 5]
    assert rows["two-cores"]["threads"] == 2
    assert set(rows["two-cores"]["speedup"]) == {"torchvision_threads", "torchvision_list"}
    for row in rows.values():
        assert all(ratio > 0 for ratio in row["speedup"].values())
    ours = rows["photos"]["contenders"]["gpu" if device == "cuda" else "cpu"]
    assert (ours["equal_images"], ours["backends"]) == (5, {device: 5})


def small_load():
    return Load([generate(64, 64, 0)], 2, 2, torch.get_num_threads())


def small_suite(*names, device="cpu"):
    return suites.suite([suites.Job(x, device, [generate(64, 64, 0)], 2, 1) for x in names])


def test_ratio_is_the_peers_time_over_ours_on_the_same_device(measured):
    def on_the_cpu(contenders_):
        return [contenders.LIST._replace(name=each.name) for each in contenders_]

    suite = small_suite("photos", "two-cores", device="cuda")
    cases = [x._replace(ours=on_the_cpu(x.ours), peers=on_the_cpu(x.peers)) for x in suite.cases]
    result = measured(suite._replace(cases=cases))
    times = {name: entry["milliseconds"] for name, entry in result.rows["photos"].items()}
    rivals = {"torchvision_gpu": "gpu", "nvimagecodec": "gpu", "torchvision_threads": "cpu"}
    assert result.speedup("photos") == {x: times[x] / times[ours] for x, ours in rivals.items()}
    assert "nvjpeg" in times
    assert list(result.speedup("two-cores")) == ["torchvision_threads", "torchvision_list"]


def test_images_that_a_gpu_passes_to_the_cpu_are_counted(monkeypatch):
    monkeypatch.setattr(contenders, "decode_jpeg", lambda files, **_: decode_jpeg(files))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    run = contenders.GPU.make(small_load())
    figures = run.figures({"milliseconds": 4, "microseconds": 4000})
    assert (figures["remark"], figures["images_per_second"]) == (
        "2 images went to the CPU",
        500,
    )


def test_nvimagecodec_gets_bytes_and_a_thread_for_each_core(monkeypatch):
    def decoder(max_num_cpu_threads):
        return SimpleNamespace(decode=lambda files, params: [(max_num_cpu_threads, params, files)])

    library = SimpleNamespace(Decoder=decoder, DecodeParams=dict)
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", library)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    load = small_load()
    given = contenders.GPU_PEERS[1].make(load).once()
    assert given == [(load.threads, {"apply_exif_orientation": False}, load.distinct * 2)]


@pytest.mark.parametrize(
    ("spoil", "is_exact", "is_wrong"),
    [
        (lambda image: image ^ 1, True, True),
        (lambda image: image ^ 1, False, False),
        (lambda image: image.flip(0), False, True),
        (lambda image: image[:1], False, True),
    ],
)
def test_wrong_pixels_are_not_timed(measured, spoil, is_exact, is_wrong):
    def spoiled(problem):
        return problem.run(lambda files: [*map(spoil, decode_jpeg(files))], "cpu", is_exact)

    suite = small_suite("single")
    (case,) = suite.cases
    result = measured(suite._replace(cases=[case._replace(ours=[Contender("cpu", spoiled)])]))
    entry = result.rows["single"]["cpu"]
    assert (entry["problem"] or "").startswith("wrong: ") == is_wrong
    assert (entry["milliseconds"] is None) == is_wrong
    assert (result.speedup("single")["torchvision_list"] is None) == is_wrong


def test_busy_host_and_flat_pictures_are_beside_our_own_usual_calls(measured, monkeypatch):
    monkeypatch.setattr(pictures, "LARGE", (96, 64))
    result = measured(small_suite("busy", "flat"))
    ratios = [name for row in result.rows for name, x in result.speedup(row).items() if x]
    assert ratios == ["idle"] * 2 + ["photograph"] * 4


@pytest.mark.parametrize("is_right", [True, False])
def test_loader_is_checked_and_leaves_no_files(measured, monkeypatch, tmp_path, is_right):
    def batches(folder, count, device):
        return (x if is_right or count == 1 else 1 - x for x in right(folder, count, device))

    right = loading.Folder.batches
    monkeypatch.setattr(loading.Folder, "batches", batches)
    monkeypatch.setattr(suites, "PASS", 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = measured(small_suite("loader")).rows
    assert list(rows) == ["loader", "a tenth progressive", "four cores"]
    assert [bool(x["ours"].get("images_per_second")) for x in rows.values()] == [is_right] * 3
    assert not is_right or not any(tmp_path.iterdir())


def test_training_step_is_beside_one_on_a_batch_that_is_ready(measured, monkeypatch):
    monkeypatch.setattr(loading, "MODELS", {"tiny": ("VisionTransformer", 224, 112, 1, 1, 8, 8)})
    assert measured(small_suite("training")).speedup("tiny")["synthetic"] > 0


def test_any_folder_is_sorted_by_size_and_bad_files_are_skipped(monkeypatch, tmp_path):
    monkeypatch.setattr(pictures, "LARGE_PIXELS", 1000)
    small, large = generate(20, 20, 0), generate(40, 40, 0)
    for name, file in {"a": small, "b": large, "c": small[:-50], "d": b"junk"}.items():
        (tmp_path / f"{name}.jpg").write_bytes(file)
    (tmp_path / "folder.jpg").mkdir()
    notes = []
    found = [pictures.find(tmp_path, notes.append, kind, 8) for kind in ("photos", "large")]
    assert found == [[small], [large]]
    assert notes == ["photos: found 4 files, of which 1 are sound 8-bit JPEG"]


def test_files_saved_again_keep_their_tables_and_have_full_chroma():
    file = generate(32, 32, 0)
    again = pictures.saved_again(file, subsampling="4:4:4")
    before, after = (Image.open(io.BytesIO(each)) for each in (file, again))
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
