"""ImageLoader over whole passes: seeds, running ahead, leaving early, memory, and the example."""

import itertools
import re
import runpy
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from memory import MIB, assert_flat, memory_in_use
from operator_rules import side_stream
from processes import run_python
from samples import photo, save
from torch.utils.data import DataLoader, Dataset

import torchkeel
from torchkeel.attention._bounds import within_bounds
from torchkeel.image import ImageLoader, JpegError, _batch, decode_resized

EXAMPLE = Path(__file__).parents[2] / "examples" / "jpeg" / "train.py"
FILES = [photo(30 + 3 * seed, 70 - 4 * seed, seed) for seed in range(12)]


class NoisyLabels(Dataset):
    def __len__(self):
        return len(FILES)

    def __getitem__(self, index):
        return FILES[index], index + torch.rand(())


def random_corner(height, width):
    return *torch.randint(10, (2,)).tolist(), height - 10, width - 10


def two_epochs(seed, **options):
    """The data set, the crops and the loop all draw from torch's generator."""
    torch.manual_seed(seed)
    loader = ImageLoader(DataLoader(NoisyLabels(), 2, shuffle=True), 8, flip=0.5, **options)
    return [[(*batch, torch.rand(3)) for batch in loader] for _ in range(2)]


@pytest.mark.parametrize("crops", ["random", random_corner])
def test_same_seed_gives_the_same_batches_at_any_depth_and_on_any_threads(device, crops):
    options = {"crops": crops, "device": device}
    expected = two_epochs(0, prefetch=0, threads=1, **options)
    for prefetch, threads in (1, 3), (2, 1), (9, 5):
        actual = two_epochs(0, prefetch=prefetch, threads=threads, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("crops", ["random", random_corner])
def test_no_two_images_batches_epochs_or_seeds_share_their_crops(crops):
    loader = ImageLoader([FILES[-1:] * 2] * 2, 8, crops=crops)
    images = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        images += [*loader, *loader]
    assert len(torch.cat(images).unique(dim=0)) >= 14  # Of 16. The function has 100 crops.


def test_own_generator_leaves_torchs_alone():
    def epoch():
        generator = torch.Generator().manual_seed(5)
        return list(ImageLoader([FILES] * 2, 8, crops=random_corner, generator=generator))

    state, expected = torch.get_rng_state(), epoch()
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    torch.testing.assert_close(epoch(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_batches_are_decoded_ahead_of_the_loop_and_no_further(monkeypatch, prefetch):
    decode_into, decoded, taken = _batch.decode_into, threading.Semaphore(0), itertools.count()

    def counting(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        decoded.release()
        return decode_into(*arguments)

    monkeypatch.setattr(_batch, "decode_into", counting)
    batches = iter(ImageLoader(((FILES, number) for number in taken), 8, prefetch=prefetch))
    next(batches)
    assert all(decoded.acquire(timeout=60) for _ in range(1 + prefetch))
    assert next(taken) == 1 + prefetch


@pytest.mark.parametrize("source", ["paths", "bytes"])
def test_no_python_function_runs_for_each_image(device, tmp_path, source):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])
    file = str(path) if source == "paths" else FILES[0]

    def calls_for(count):
        calls = []
        loader = ImageLoader([[file] * count], 8, crops="random", flip=0.5, device=device)

        def note(frame, event, _):
            if event == "call":
                calls.append(frame.f_code)

        threading.setprofile(note)
        sys.setprofile(note)
        try:
            list(loader)
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        return len(calls)

    few = calls_for(1)
    assert 0 < calls_for(1000) < few + 100  # Waiting for a thread takes a few more or fewer.


@pytest.mark.parametrize("crops", [None, random_corner])
@pytest.mark.parametrize("prefetch", [0, 5])
def test_sources_error_comes_after_its_good_batches(crops, prefetch):
    def failing():
        yield from ((FILES, number) for number in range(3))
        raise KeyError("lost shard")

    batches = iter(ImageLoader(failing(), 8, crops=crops, prefetch=prefetch))
    assert [next(batches)[1] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(KeyError, match="lost shard"):
        next(batches)


@pytest.mark.parametrize("crops", [None, random_corner])
@pytest.mark.parametrize("way", ["break", "exception", "bad file"])
def test_leaving_the_loop_early_leaves_nothing_behind(device, crops, way):
    labels, closed = [], []

    class Endless:
        def __iter__(self):
            try:
                while True:
                    labels.append(weakref.ref(label := torch.zeros(1)))
                    yield [*FILES, photo(format="PNG"), *[b""] * (way == "bad file")], label
            finally:
                closed.append(True)

    def leave():
        for _ in loader:
            if way == "exception":
                raise ZeroDivisionError
            break

    loader = ImageLoader(Endless(), 8, crops=crops, device=device)
    threads, memory = set(threading.enumerate()), torch.cuda.memory_allocated()
    try:
        leave()
    except (ZeroDivisionError, JpegError):
        assert closed  # Though the traceback is alive.
    assert closed
    assert set(threading.enumerate()) <= threads
    assert not any(label() is not None for label in labels)
    assert torch.cuda.memory_allocated() <= memory


EXIT_IN_A_LOOP = """
import itertools, sys
from torchkeel.image import ImageLoader
batches = iter(ImageLoader(itertools.repeat([sys.argv[1]] * 64), 64, threads=3, device=sys.argv[2]))
next(batches)
"""


@pytest.mark.any_torch
def test_program_may_end_in_the_middle_of_a_pass(device, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])
    assert run_python("-W", "ignore", "-c", EXIT_IN_A_LOOP, path, device).stderr == ""


def test_native_threads_end_when_there_is_no_work():
    def native_threads():
        names = []
        for task in Path("/proc/self/task").iterdir():
            try:
                names.append((task / "comm").read_text())
            except OSError:  # It has just ended.
                continue
        return names.count("torchkeel\n")

    batches = iter(ImageLoader(itertools.repeat(FILES), 8, threads=3))
    assert any(native_threads() for _ in itertools.islice(batches, 1000))
    batches.close()
    assert any(time.sleep(0.1) or not native_threads() for _ in range(300))


@pytest.mark.gpu
def test_another_operators_fault_outlasts_a_loop_that_is_left_early():
    batches = iter(ImageLoader([FILES] * 8, 8, device="cuda"))
    next(batches)
    within_bounds("block column", torch.tensor([3], device="cuda"), -1, 2)
    torch.cuda.synchronize()
    for _ in range(5):
        next(batches)
    batches.close()
    with pytest.raises(ValueError, match=r"got 3\. An earlier call"):
        torchkeel.check()


@pytest.mark.gpu
def test_batches_stay_intact_for_a_stream_that_lags_behind():
    batches = [FILES[first:] + FILES[:first] for first in range(12)]
    expected = torch.stack([decode_resized(files, 64, device="cuda") for files in batches])
    with side_stream():
        copies = []
        for images in ImageLoader(batches, 64, device="cuda"):
            torch.cuda._sleep(20_000_000)
            copies.append(images.clone())
        assert torch.equal(torch.stack(copies), expected)


def grey(level, **options):
    return save(np.full((3, 8 + level % 5, 16), level, np.uint8), quality=100, **options)


def check_long_epoch(folder, count, device):
    """Each picture's grey level is its label, and every 50th file is bad."""
    folder.mkdir(exist_ok=True)
    files = [grey(level, progressive=level % 9 == 0) for level in range(200)]
    files[7] = grey(7, format="PNG")
    files[0], files[50], files[100], files[150] = b"", b"<html>", FILES[0][:-99], None
    samples = [(str(folder / f"{index}.jpg"), index % 200) for index in range(count)]
    for path, label in samples:
        if files[label] is not None:
            Path(path).write_bytes(files[label])

    batches = DataLoader(samples, 20, shuffle=True)
    options = {"crops": "random", "flip": 0.5, "dtype": torch.uint8, "on_error": "mask"}
    seen, used = torch.zeros(200, dtype=torch.int64), []
    for number, (images, labels, valid) in enumerate(
        ImageLoader(batches, 4, device=device, threads=3, **options)
    ):
        assert torch.equal(valid, labels % 50 != 0)
        assert (images.cpu().flatten(1) == (labels * valid)[:, None]).all()
        seen += labels.bincount(minlength=200)
        if number in (len(batches) // 5, len(batches) - 5):
            time.sleep(0.2)  # The batches that are under way hold scratch memory.
            used.append(memory_in_use(device))
    assert (seen == count // 200).all()
    # malloc caches up to a quarter of a MiB for each thread, and a stream may need one more block.
    assert_flat(*used, heap=MIB, reserved=32 * MIB)
    return used


def test_long_epoch_with_bad_files_has_flat_memory_and_every_label_in_its_place(device, tmp_path):
    check_long_epoch(tmp_path, 100_000 if device == "cuda" else 10_000, device)


@pytest.fixture
def two_classes(tmp_path):
    pytest.importorskip("torchvision")
    for name, darkest in ("dark", 0), ("light", 200):
        (tmp_path / name).mkdir()
        for level in range(darkest, darkest + 20):
            (tmp_path / name / f"{level}.jpg").write_bytes(grey(level))
    (tmp_path / "dark" / "0.jpg").write_bytes(b"junk")
    (tmp_path / "dark" / "1.jpg").write_bytes(grey(1, format="PNG"))
    return [str(tmp_path), "--size=16", "--batch=18", "--save", str(tmp_path / "weights.pt")]


@pytest.mark.any_torch
def test_example_shows_its_progress_on_a_terminal(two_classes, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    runpy.run_path(str(EXAMPLE))["main"]([*two_classes, "--epochs=1", "--device=cpu"])
    assert "100%" in "".join(capsys.readouterr())


@pytest.mark.any_torch
def test_example_learns(device, two_classes, capsys):
    runpy.run_path(str(EXAMPLE))["main"]([*two_classes, "--epochs", "5", "--device", device])
    losses = re.findall(r"loss ([\d.]+), \d of 4 right, 1 bad files", capsys.readouterr().out)
    assert len(losses) == 5
    assert min(map(float, losses[-2:])) < 0.1  # Guessing gives 0.69.
    assert torch.load(two_classes[-1], "cpu")["classes"] == ["dark", "light"]


@pytest.mark.any_torch
def test_example_runs_under_torchrun(two_classes):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    result = run_python(*launcher.split(), EXAMPLE, *two_classes, "--epochs=1", "--device=cpu")
    assert re.fullmatch(r"Epoch 1 of 1: .* of 4 right, 1 bad files", result.stdout.strip())
