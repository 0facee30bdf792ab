"""What ImageLoader yields, against torchvision's transforms and Pillow."""

import io
import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from samples import as_tensor, exif, libjpeg, noise, photo, save, with_segment
from torch.utils.data import DataLoader

from torchkeel.image import ImageLoader, JpegError, _batch, _crops, decode_resized, record_outcomes

transforms = pytest.importorskip("torchvision.transforms.v2")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILES = [photo(30 + 7 * seed, 90 - 9 * seed, seed, progressive=seed == 2) for seed in range(6)]


def load(files, size=16, **options):
    (batch,) = ImageLoader([files], size, **options)
    return batch


def written(folder, files):
    paths = [folder / f"{index}.jpg" for index in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)
    return paths


@pytest.mark.parametrize("kind", [str, bytes, "Path", "tensor", "mixed"], ids=str)
def test_batches_are_decode_resizeds_and_the_others_pass_through(device, tmp_path, kind):
    paths = written(tmp_path, FILES)
    sources = {
        str: list(map(str, paths)),
        bytes: FILES,
        "Path": paths,
        "tensor": list(map(as_tensor, FILES)),
        "mixed": [*paths[:1], *FILES[1:]],
    }[kind]
    options = {"mean": MEAN, "std": STD, "dtype": torch.bfloat16, "device": device}
    note = object()
    loader = ImageLoader(
        [(sources[:4], 0, note), (sources[4:], 1, note), ([], 2, note)], 9, **options
    )
    for _ in range(2):
        images, numbers, notes = zip(*loader, strict=True)
        assert (len(loader), numbers, notes) == (3, (0, 1, 2), (note,) * 3)
        assert torch.equal(torch.cat(images), decode_resized(FILES, 9, **options))


@pytest.mark.parametrize("workers", [0, 1])
def test_dataloader_keeps_its_own_order(tmp_path, workers):
    samples = [(str(path), label) for label, path in enumerate(written(tmp_path, FILES))]
    batches = DataLoader(samples, 4, shuffle=True, num_workers=workers)
    torch.manual_seed(3)
    order = torch.cat([labels for _, labels in batches])
    torch.manual_seed(3)
    images, labels = map(torch.cat, zip(*ImageLoader(batches, 8), strict=True))
    assert torch.equal(labels, order)
    assert torch.equal(images, decode_resized(FILES, 8)[order])


def test_empty_batch_and_empty_source_give_nothing(device):
    assert load([], device=device, crops="random").shape == (0, 3, 16, 16)
    assert list(ImageLoader([], 16, device=device)) == []


def test_inference_mode_and_autocast_change_no_batch(device):
    with torch.inference_mode(), torch.autocast(device):
        images = load(FILES, device=device)
    torch.testing.assert_close(images, load(FILES, device=device), rtol=0, atol=0)


def test_batch_of_only_files_gives_only_images():
    for files in FILES, [as_tensor(FILES[0])] * 6:  # The tensors are stacked into one.
        images = torch.cat(list(ImageLoader(DataLoader(files, 4), 8)))
        assert torch.equal(images, decode_resized(files, 8))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(20, 20), (3, 2), (70, 131)], ids=str)
@pytest.mark.parametrize("has_kernel", [True, False])
def test_filters_are_torchvisions(device, monkeypatch, interpolation, size, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(_batch, "_has_kernel", lambda recipe: False)
    files = [save(noise(np.random.default_rng(0), 41, 67) // 128 * 255), FILES[2], photo(4, 5)]

    def choose(height, width):
        return 1, 2, height - 2, width - 3

    images = load(files, size, crops=choose, flip=1, interpolation=interpolation, device=device)
    mode = transforms.InterpolationMode(interpolation)
    for image, pixels in zip(images, map(libjpeg, files), strict=True):
        box = choose(*pixels.shape[1:])
        expected = transforms.functional.resized_crop(pixels.double(), *box, size, mode)
        # Torch's own operator finds each tap's position in float32, to an ulp of the side.
        allowed = 131 * torch.finfo(torch.float32).eps
        expected = expected.clamp(0, 255).flip(-1) / 255
        torch.testing.assert_close(image.cpu().double(), expected, rtol=0, atol=allowed)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [(5, 19), (1, 1), (1, 4)], ids=str)
def test_channels_last_changes_only_the_strides(device, dtype, size):
    files = [*FILES, b"junk", photo(format="PNG")]
    options = {"dtype": dtype, "device": device, "on_error": "mask"}
    images, _ = load(files, size, memory_format=torch.channels_last, **options)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images, load(files, size, **options)[0])


def test_central_crop_is_that_of_resize_and_center_crop():
    sides = np.array([[375, 500], [500, 333], [256, 256], [1, 9], [3000, 4000]])
    boxes = [[24, 86, 328, 328], [104, 21, 291, 291], [16, 16, 224, 224], [0, 4, 1, 1]]
    assert _crops.central(sides, (224, 224), 0.875).tolist() == [*boxes, [188, 688, 2625, 2625]]
    assert _crops.central(sides[:2], (1, 2), 1).tolist() == [[62, 0, 250, 500], [167, 0, 166, 333]]
    file = photo(32, 48)
    (image,) = load([file], 28, crops="center", dtype=torch.uint8)
    assert torch.equal(image, transforms.CenterCrop(28)(libjpeg(file)))


@pytest.mark.parametrize("sides", [(375, 500), (40, 400), (900, 30), (2, 3), (1, 1)], ids=str)
def test_random_crops_are_distributed_as_torchvisions(sides):
    count, scale, ratio = 1000, (0.08, 1), (3 / 4, 4 / 3)
    torch.manual_seed(0)
    image = torch.empty(3, *sides)
    theirs = [transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(count)]
    ours = _crops.random_resized(np.array([sides] * count), scale, ratio, np.random.default_rng(0))
    assert (ours >= [0, 0, 1, 1]).all()
    assert (ours[:, :2] + ours[:, 2:] <= sides).all()
    for one, other in zip(ours.T, np.array(theirs).T, strict=True):
        steps = np.arange(max(sides) + 1)[:, None]
        distance = abs((one <= steps).mean(1) - (other <= steps).mean(1)).max()
        assert distance < 1.95 * np.sqrt(2 / count)  # Kolmogorov and Smirnov's, at p = 0.001.


def test_flip_is_a_probability_for_each_image():
    plain = load(FILES[:1], 4)
    torch.manual_seed(0)
    images = load(FILES[:1] * 400, 4, flip=0.25)
    is_flipped = (images == plain.flip(-1)).flatten(1).all(1)
    assert (images[~is_flipped] == plain).all()
    assert 70 < is_flipped.sum() < 130


def test_crop_function_sees_the_oriented_size_of_each_good_file(device):
    files, seen = [with_segment(photo(20, 50), 0xE1, exif(6)), b"junk"], []

    def choose(height, width):
        seen.append((height, width))
        return 30, 0, 20, 10

    options = {"dtype": torch.uint8, "apply_exif_orientation": True, "on_error": "mask"}
    images, _ = load(files, (20, 10), crops=choose, device=device, **options)
    assert seen == [(50, 20)]
    assert torch.equal(images[0].cpu(), libjpeg(files[0]).rot90(-1, (1, 2))[:, 30:, :10])


def test_wrong_crop_names_its_file(tmp_path):
    with pytest.raises(ValueError, match=r"crop of file 0 \(.*0\.jpg\) .* got \(0, 0, 31, 90\)"):
        load(written(tmp_path, FILES), crops=lambda height, width: (0, 0, height + 1, width))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_large_images_go_a_few_at_a_time(device, monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(_batch, "_has_kernel", lambda recipe: False)
    files = [b"junk", *FILES, photo(99, 99), FILES[0][:-99], FILES[1]]
    with record_outcomes() as outcomes:
        expected = load(files, device=device, on_error="mask")
        monkeypatch.setattr(_batch, "_PIXELS_AT_ONCE", 7000)
        torch.testing.assert_close(
            load(files, device=device, on_error="mask"), expected, rtol=0, atol=0
        )
    assert outcomes[: len(files)] == outcomes[len(files) :]
    assert [outcome.backend for outcome in outcomes[:4]] == ["cpu", device, device, device]


@pytest.mark.gpu
@pytest.mark.parametrize("progressive", [False, True])
def test_a_small_crop_takes_less_gpu_memory_than_its_image(return_gpu_memory, progressive):
    file = save(
        np.tile(noise(np.random.default_rng(0), 1, 6000), (1, 4000, 1)),
        quality=20,
        progressive=progressive,
    )
    options = {"crops": lambda *_: (1801, 2903, 224, 224), "dtype": torch.uint8}
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    images = load([file], 224, device="cuda", **options)
    assert torch.cuda.max_memory_allocated() - before < 3 * 4000 * 6000 // 2
    assert torch.equal(images.cpu(), load([file], 224, **options))


@pytest.mark.gpu
def test_large_photographs_take_little_gpu_memory(return_gpu_memory):
    file = save(noise(np.random.default_rng(0), 94, 125).repeat(32, 1).repeat(32, 2)[:, :3000])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    images = load([file] * 64, 224, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 2**30  # The images alone are 2.3 GB.
    torch.testing.assert_close(images.cpu(), load([file], 224).expand_as(images))


@pytest.mark.parametrize("from_paths", [False, True])
def test_other_formats_have_pillows_pixels(device, tmp_path, from_paths):
    files = [photo(format=kind) for kind in ("PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG")]
    files += [photo(mode=mode, format="PNG") for mode in ("1", "L", "LA", "RGBA")]
    files += [photo(mode="P", format="PNG", transparency=bytes(range(9)))]
    sources = written(tmp_path, files) if from_paths else files
    options = {"crops": lambda *_: (3, 5, 17, 33), "flip": 1, "dtype": torch.uint8}
    with record_outcomes() as outcomes:
        images = load(sources, (17, 33), device=device, **options)
    assert outcomes[1] == ("pillow", "it is a WEBP file", None)
    for image, file in zip(images, files, strict=True):
        pixels = np.array(Image.open(io.BytesIO(file)).convert("RGBA"))[3:20, 5:38, :3]
        assert torch.equal(image.cpu().flip(-1).permute(1, 2, 0), torch.from_numpy(pixels))


def test_sixteen_bits_are_scaled_and_not_clipped():
    Image.fromarray(np.array([[0, 25700, 65535]], np.uint16)).save(file := io.BytesIO(), "PNG")
    assert load([file.getvalue()], (1, 3), dtype=torch.uint8).tolist() == [[[[0, 100, 255]]] * 3]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_other_formats_are_oriented_too(kind):
    file = photo(20, 50, format=kind, exif=exif(6))
    pixels = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    (image,) = load([file], (50, 20), dtype=torch.uint8, apply_exif_orientation=True)
    assert torch.equal(image.permute(1, 2, 0), torch.from_numpy(pixels))


def test_without_pillow_a_png_is_not_passed_off_as_a_bad_file(monkeypatch):
    png = photo(format="PNG")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert load([FILES[0], b"junk"], on_error="mask")[1].tolist() == [True, False]
    with pytest.raises(ImportError, match="file 0 is a PNG file, which needs Pillow"):
        load([png], on_error="mask")


BAD_FILES = {
    "it is empty": b"",
    "HTML": b"<html>",
    "cut off|truncated|ends": FILES[0][:-99],
    "Pillow cannot read it as a PNG file.*truncated": photo(format="PNG")[:-999],
    "Pillow cannot read it as a GIF": b"GIF8",
    "max_pixels": photo(99, 99, format="PNG"),
    "32-bit": photo(mode="F", format="TIFF"),
}


@pytest.mark.parametrize(("cause", "file"), BAD_FILES.items(), ids=list(BAD_FILES))
def test_bad_file_reaches_the_loop_at_its_batch_by_name(device, tmp_path, cause, file):
    good, bad = written(tmp_path, [FILES[0], file])
    batches = [[good], [good], [good, bad], [good]]
    batches = iter(ImageLoader(batches, 8, max_pixels=9000, prefetch=3, device=device))
    assert torch.equal(next(batches), next(batches))
    with pytest.raises(JpegError, match=rf"batch 2: .* file 1 \(.*1\.jpg\): .*({cause})") as error:
        next(batches)
    assert (error.value.index, error.value.path) == (1, str(bad))


@pytest.mark.parametrize("odd_name", [[], ["a\0b"], ["\ud800"]], ids=ascii)
def test_mask_comes_last_and_bad_places_are_zero(device, tmp_path, odd_name):
    good, video, *bad = written(tmp_path, [FILES[0], b"\0\0\0\x20ftypisom", *BAD_FILES.values()])
    os.truncate(video, 2**32)
    good = good.rename(tmp_path / os.fsdecode(b"caf\xe9.jpg"))
    files = [good, video, *bad, tmp_path, tmp_path / "missing", *odd_name, good]
    options = {"mean": MEAN, "std": STD, "device": device, "max_pixels": 9000}
    ((images, label, valid),) = ImageLoader([(files, 7)], 8, on_error="mask", **options)
    assert (label, valid.tolist()) == (7, [file == good for file in files])
    assert torch.equal(images[valid], decode_resized([good, good], 8, **options))
    assert not images[~valid].any()


def test_missing_file_is_the_errors_cause(tmp_path):
    with pytest.raises(JpegError, match=r"gone\.jpg.*No such file") as error:
        load([*written(tmp_path, FILES), tmp_path / "gone.jpg"])
    assert isinstance(error.value.__cause__, FileNotFoundError)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batches": "photos"}, TypeError, "batches must be an iterable of batches, got 'photos'"),
        ({"batches": ["a.jpg"]}, TypeError, "a batch must be a list of files.* got 'a.jpg'"),
        ({"batches": [{"image": []}]}, TypeError, r"a batch must be .* \(files, \*others\)"),
        ({"batches": [([5], 0)]}, TypeError, "file 0 must be bytes, a path .* got int"),
        ({"size": 0}, ValueError, "size must be .* got 0"),
        ({"crops": "centre"}, ValueError, "crops.* must be .*'center', got 'centre'"),
        ({"crops": torch.ones(1, 4)}, ValueError, "crops.* must be"),
        ({"flip": 2}, ValueError, "flip must be from 0 up to 1, got 2"),
        ({"flip": float("nan")}, ValueError, "flip must be .* got nan"),
        ({"flip": True}, TypeError, "flip must be a number, such as 0.5, got True"),
        ({"interpolation": "area"}, ValueError, "interpolation must be .* got 'area'"),
        ({"memory_format": torch.preserve_format}, ValueError, "memory_format must be"),
        ({"prefetch": -1}, ValueError, "prefetch must not be negative, got -1"),
        ({"threads": 0}, ValueError, "threads must be positive, got 0"),
        ({"on_error": "none"}, ValueError, "on_error must be 'raise' or 'mask', got 'none'"),
        ({"scale": (1, 0.5)}, ValueError, r"scale must be .* rising order, got \(1, 0.5\)"),
        ({"ratio": 1}, TypeError, "ratio must be two numbers, got 1"),
        ({"center_fraction": 0}, ValueError, "center_fraction must be above 0"),
        ({"generator": 5}, TypeError, "generator must be a torch.Generator, got 5"),
        ({"device": "meta"}, ValueError, "device must be the CPU or a CUDA device"),
        ({"mean": 1, "dtype": torch.uint8}, ValueError, "mean and std need a floating-point"),
    ],
)
def test_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=f"^ImageLoader: {message}"):
        list(ImageLoader(**{"batches": [FILES], "size": 8} | arguments))
