"""Decoding as a training job does it: for long, from threads and workers, and on side streams."""

import contextlib
import gc
import timeit

import numpy as np
import pytest
import torch
from memory import assert_flat, memory_in_use
from operator_rules import in_many_threads, side_stream
from samples import as_tensor, libjpeg, noise, photo, save
from torch.utils.data import DataLoader
from torch_settings import threads

from torchkeel.image import JpegError, decode_jpeg, decode_resized, record_outcomes

KIB, MIB = 2**10, 2**20


def mixed_files(seed):
    options = [{}, {"subsampling": 0}, {"progressive": True}, {"mode": "L"}]
    return [photo(20 + seed, 90 - 9 * index, seed, **kind) for index, kind in enumerate(options)]


def assert_right(images, files):
    assert len(images) == len(files)
    assert all(map(torch.equal, (image.cpu() for image in images), map(libjpeg, files)))


def test_memory_is_flat_over_a_thousand_batches(device, tmp_path):
    good = mixed_files(0)
    if device == "cuda":  # So that one lost staging buffer in each batch would show.
        good.append(save(noise(np.random.default_rng(0), 200, 200), quality=100, subsampling=0))
    bad = [good[0][:-99], good[2][:-99], photo(format="PNG"), tmp_path / "missing.jpg"]
    sources = [*good, as_tensor(good[0])]

    def run(batches):
        for _ in range(batches // 4):
            decode_jpeg(sources, "RGB", device)
            decode_jpeg(bad + sources, "GRAY", device, on_error="none")
            decode_resized(bad + sources, 8, device=device, on_error="mask")
            try:
                decode_jpeg(sources + bad, device=device)
            except JpegError:
                continue
            pytest.fail("the bad files were decoded")
        return memory_in_use(device)

    assert_flat(run(100), run(1000))


def test_threads_decode_at_once(device):
    def work(seed):
        files = mixed_files(seed)
        stream = torch.cuda.Stream() if device == "cuda" and seed % 2 else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            with record_outcomes() as outcomes:
                batches = [
                    decode_jpeg([*files, b"junk"], "RGB", device, on_error="none")
                    for _ in range(20)
                ]
            for images in batches:
                assert images.pop() is None
                assert_right(images, files)
        return [outcome.backend for outcome in outcomes]

    for _, backends in in_many_threads(work, range(6)):
        assert backends == [device, device, device, device, "cpu"] * 20


def load(files, collate):
    gc.collect()  # A worker that freed its parent's GPU tensors would fail.
    return DataLoader(
        files, 4, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )


def decode_on_two_threads(files):
    torch.set_num_threads(2)
    return decode_jpeg(files, "RGB")


def test_forked_workers_decode_on_the_cpu_after_their_parent_has_decoded(device):
    files = mixed_files(0) + mixed_files(1)
    with threads(2):
        decode_on_two_threads(files)
        decode_jpeg(files, device=device)
        images = [image for batch in load(files, decode_on_two_threads) for image in batch]
    assert_right(images, files)
    assert_right(decode_jpeg(files, "RGB", device), files)


def test_workers_read_and_the_parent_decodes(device):
    files = mixed_files(0) + mixed_files(1)
    batches = [decode_jpeg(batch, "RGB", device) for batch in load([*map(as_tensor, files)], list)]
    assert_right([image for batch in batches for image in batch], files)


@pytest.mark.gpu
def test_forked_worker_that_asks_for_the_gpu_is_told_to_spawn():
    decode_jpeg(photo(), device="cuda")
    with pytest.raises(RuntimeError, match="spawn"):
        list(load([photo()], lambda files: decode_jpeg(files, device="cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize("busy", ["own", "default"])
def test_images_are_ready_in_the_order_of_a_side_stream(busy):
    files = [*mixed_files(0), photo(600, 800), photo(600, 800, progressive=True)]
    decode_jpeg(files, "RGB", "cuda")  # Loading a kernel would wait for every stream.
    with side_stream() as side:
        stale = decode_jpeg(files, "RGB", "cuda")
        with torch.cuda.stream(side if busy == "own" else torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)
        # The new images get this memory. Work on any other stream would be too early or too late.
        for image in stale:
            image.fill_(1)
        del stale, image
        assert_right([image.clone() for image in decode_jpeg(files, "RGB", "cuda")], files)


@pytest.mark.gpu
def test_one_photograph_at_a_time_is_faster_on_the_gpu_than_on_the_cpu():
    file = photo(480, 640, quality=95)

    def best_seconds(device):
        return min(
            timeit.repeat(
                lambda: decode_jpeg(file, "RGB", device)[0, 0, 0].item(), number=1, repeat=200
            )
        )

    assert best_seconds("cuda") < best_seconds("cpu")
