"""The nvjpeg back end. A failure lists every file at fault, with its outcome and its error."""

import ctypes
import os

import numpy as np
import pytest
import torch
from encoder import Layout, encode
from operator_rules import in_many_threads, side_stream
from poison import poison_free_memory
from samples import MODES, SAMPLINGS, exif, photo, with_segment, without_segments

from torchkeel import _native
from torchkeel.image import _nvjpeg, decode_jpeg, jpeg_info, record_outcomes
from torchkeel.testing.footprint import resident_bytes

pytestmark = pytest.mark.skipif(not _native.build_info().with_cuda, reason="built without CUDA")

TAKEN = ("grey", "4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1", "4:1:0")
SIZES = ((1, 1), (3, 5), (16, 16), (17, 33), (65, 67), (96, 128), (201, 303))

# Decoders may differ by 1 in each sample's IDCT. Chroma changes by at most 1 a pixel here, and they
# may take it from up to 3 pixels away. Blue is luma plus 1.772 times chroma, rounded once more.
TOLERANCE = 1 + round(1.772 * (1 + 3)) + 1


def picture(height, width, seed=0):
    """Rough luma, which shows a misplaced pixel, under smooth chroma, which hides no wrong one."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    chroma = [128 + 30 * np.sin((x + y) / 60 + 1 + seed), 128 - 30 * np.cos((x - y) / 60 + seed)]
    return np.stack([random.integers(60, 196, (height, width)), *chroma]).astype(np.uint8)


def file_of(sampling="4:2:0", size=(96, 128), seed=0, **layout):
    return encode(picture(*size, seed), Layout(SAMPLINGS[sampling], **layout), quality=95)


def declined_files():
    return {
        "progressive": photo(96, 128, progressive=True),
        "neither grey nor YCbCr": photo(96, 128, mode="CMYK"),
        "3 scans": file_of(scans=((0,), (1,), (2,))),
        "subsampled by 2 x 4": file_of("2x4"),
        "component 1 has sampling factors of 2 x 1": file_of("mixed"),
        "no Huffman tables": without_segments(file_of(), 0xC4),
    }


def on_gpu(files, mode="RGB", **options):
    return decode_jpeg(files, mode, "cuda", backend="nvjpeg", **options)


def assert_nvjpeg_decodes(files, mode="RGB", **options):
    """`files` maps names to files. Under `pytest -s`, prints the worst difference."""
    poison_free_memory("cuda")
    with record_outcomes() as outcomes:
        images = on_gpu(list(files.values()), mode, **options)
    expected = decode_jpeg(list(files.values()), mode, **options)
    faults, worst = [], 0
    for name, outcome, image, wanted in zip(files, outcomes, images, expected, strict=True):
        assert (image.shape, image.is_cuda, image.is_contiguous()) == (wanted.shape, True, True)
        error = (image.cpu().int() - wanted).abs()
        worst = max(worst, int(error.max()))
        if outcome.backend != "nvjpeg" or error.max() > TOLERANCE:
            wrong = (error > TOLERANCE).nonzero().tolist()
            faults.append(
                f"{name}: {outcome}, worst of each channel {error.amax((1, 2)).tolist()}, "
                f"{len(wrong)} of {error.numel()} wrong, from {wrong[:1]} to {wrong[-1:]}"
            )
    print(f"nvjpeg, {len(files)} files, {mode}: the worst difference is {worst}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("sampling", TAKEN)
def test_it_would_take_the_usual_samplings(sampling):
    info = jpeg_info(file_of(sampling, restart_interval=3), device="cuda", backend="nvjpeg")
    assert (info.backend, info.declined) == ("nvjpeg", None)


def test_it_says_why_it_would_decline_a_file():
    restarting = file_of(restart_interval=1)
    damaged = [
        file_of()[:-100],
        restarting.replace(b"\xff\xd3", b"\xff\xd4", 1),
        restarting[: restarting.rindex(b"\xff\xd3")] + b"\xff\xd9",
    ]
    cases = [*declined_files().items(), *(("cut off, or has a marker", file) for file in damaged)]
    for reason, file in cases:
        info = jpeg_info(file, device="cuda", backend="nvjpeg")
        assert info.backend == "cpu"
        assert reason in info.declined


@pytest.mark.parametrize(
    ("version", "path"),
    [
        ("99.1", "nvidia/cu99/lib/libnvjpeg.so.99"),
        ("98.8", "nvidia/nvjpeg/lib/libnvjpeg.so.98"),
        ("97.0", "torchvision.libs/libnvjpeg.4a0b5c81.so.97"),
    ],
)
def test_a_packages_copy_is_found_for_its_version_of_cuda(version, path, tmp_path, monkeypatch):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert _nvjpeg.find_library(version) == str(tmp_path / path)
    assert _nvjpeg.find_library("96.0") == "libnvjpeg.so.96"


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_the_hardware_engines_take_the_files_that_they_can(mode):
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError as error:
        pytest.skip(f"the driver of the hardware engines is not installed: {error}")
    count, on_hardware = _native.ops._nvjpeg_hardware_image_count, {}
    for sampling in TAKEN:
        before = count()
        assert_nvjpeg_decodes({sampling: file_of(sampling)}, mode)
        on_hardware[sampling] = count() - before
    assert on_hardware == {name: int(name not in ("4:1:1", "4:1:0")) for name in TAKEN}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_mixed_batch_is_close_to_the_cpus(mode):
    cases = [(sampling, size) for size in SIZES for sampling in TAKEN]
    files = {
        f"{sampling} {size}": file_of(sampling, size, seed, restart_interval=seed % 3 * 2)
        for seed, (sampling, size) in enumerate(cases)
    }
    assert_nvjpeg_decodes(files, mode)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_every_orientation_is_applied(mode):
    files = {
        f"{sampling} turned {turn}": with_segment(file_of(sampling, (70, 91)), 0xE1, exif(turn))
        for turn in range(1, 9)
        for sampling in ("grey", "4:2:0", "4:1:1")
    }
    assert_nvjpeg_decodes(files, mode, apply_exif_orientation=True)


@pytest.mark.gpu
def test_small_and_large_batches_share_the_librarys_state():
    files = [file_of(sampling, seed=seed) for seed, sampling in enumerate(TAKEN)]
    for count in (1, 420, 2, 7):  # A large batch moves the software's Huffman decoding to the GPU.
        assert_nvjpeg_decodes({f"{i} of {count}": files[i % len(files)] for i in range(count)})


@pytest.mark.gpu
def test_bad_and_declined_files_leave_the_others_alone():
    good, declined = file_of(), list(declined_files().values())
    files = [good, good[:-100], b"not a JPEG file", *declined, good]
    with record_outcomes() as outcomes:
        images = on_gpu(files, on_error="none")
    backends = ["nvjpeg", *["cpu"] * (2 + len(declined)), "nvjpeg"]
    assert [outcome.backend for outcome in outcomes] == backends, outcomes
    assert images[1:3] == [None, None]
    for image, wanted in zip(images[3:-1], decode_jpeg(declined, "RGB"), strict=True):
        assert torch.equal(image.cpu(), wanted)
    for image in (images[0], images[-1]):
        assert (image.cpu().int() - decode_jpeg(good, "RGB")).abs().max() <= TOLERANCE


@pytest.mark.gpu
def test_a_scan_that_ends_early_is_an_error():
    good = file_of()
    images = on_gpu([good, good[: len(good) // 2] + good[-2:], good[:-2]], on_error="none")
    assert [image is None for image in images] == [False, True, False]


@pytest.mark.gpu
def test_it_keeps_the_order_of_a_side_stream():
    files = [file_of(size=(256, 256), seed=seed) for seed in range(4)]
    expected = on_gpu(files)
    with side_stream():
        torch.cuda.empty_cache()
        for _ in range(5):
            earlier = [torch.zeros_like(image) for image in expected]
            addresses = {tensor.data_ptr() for tensor in earlier}
            seen = [torch.empty_like(image) for image in expected]
            torch.cuda._sleep(20_000_000)
            torch._foreach_copy_(seen, earlier)
            del earlier
            images = on_gpu(files)
            assert all(map(torch.equal, images, expected)), "read before it was written"
            assert addresses & {image.data_ptr() for image in images}, "no memory was reused"
            assert not any(tensor.any() for tensor in seen), "written while it was being read"
            del images, seen


@pytest.mark.gpu
def test_threads_do_not_disturb_each_other():
    batches = [[file_of(sampling, seed=seed) for sampling in TAKEN] for seed in range(4)]
    expected = [on_gpu(files) for files in batches]
    torch.cuda.synchronize()

    def is_steady(index):
        files, wanted = batches[index], expected[index]
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(all(map(torch.equal, on_gpu(files), wanted)) for _ in range(10))

    assert in_many_threads(is_steady, range(4)) == [(index, True) for index in range(4)]


@pytest.mark.gpu
def test_memory_is_flat_over_a_thousand_batches():
    good = file_of()
    files = [good, with_segment(good, 0xE1, exif(6)), file_of("4:1:1"), good[:-100]]

    def run(count):
        for _ in range(count):
            on_gpu(files, on_error="none", apply_exif_orientation=True)
        free, total = torch.cuda.mem_get_info()
        return np.array([torch.cuda.memory_allocated(), resident_bytes(), total - free])

    before = run(50)
    tensors, host, gpu = run(1000) - before
    print(f"nvjpeg grew by {tensors} bytes of tensors, {host} of the host's and {gpu} of the GPU's")
    assert tensors <= 0
    assert host < 8 * 2**20
    if "PYTEST_XDIST_WORKER" not in os.environ:  # The figure is the whole GPU's.
        assert gpu < 8 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", ["4:2:0", "4:1:1"])
def test_a_scan_of_nonsense_leaves_the_others_alone(sampling):
    good = file_of(sampling)
    nonsense = good[:-2002] + b"\xff\x00" * 1000 + good[-2:]  # No code word is all ones.
    with record_outcomes() as outcomes:
        images = on_gpu([good, nonsense, good, good], on_error="none")
    assert images[1] is None
    for index in (0, 2, 3):
        assert outcomes[index].backend == "nvjpeg", outcomes
        assert torch.equal(images[index], on_gpu(good))
