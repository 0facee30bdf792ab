"""decode_resized against torchvision's transforms in float64."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from operator_rules import side_stream
from poison import poisoned_outputs
from samples import exif, libjpeg, noise, photo, save, with_segment
from torch.utils.data import DataLoader
from torch_settings import threads

from torchkeel import _native
from torchkeel.image import JpegError, _batch, decode_resized

transforms = pytest.importorskip("torchvision.transforms.v2")

EXAMPLE = Path(__file__).parents[2] / "examples" / "jpeg" / "classify.py"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
# Sums of many float32 terms, as a share of the pixels' range.
SUMMATION_ERROR = 16 * torch.finfo(torch.float32).eps


def noisy_file(height, width, seed=0):
    return save(noise(np.random.default_rng(seed), height, width), quality=95, subsampling=0)


def expected_batch(files, size, crops=None, flips=None):
    """From 0 to 255, and not rounded."""
    images = []
    for index, file in enumerate(files):
        image = libjpeg(file).double()
        if crops and crops[index]:
            image = transforms.functional.crop(image, *crops[index])
        image = transforms.functional.resize(image, size, antialias=True)
        images.append(image.flip(-1) if flips and flips[index] else image)
    return torch.stack(images)


def assert_rounded_once(batch, pixels, mean=(0, 0, 0), std=(1, 1, 1)):
    assert batch.shape == pixels.shape
    assert batch.is_contiguous()
    if batch.dtype == torch.uint8:
        expected, allowed = pixels, 0.5 + 255 * SUMMATION_ERROR
    else:
        expected = transforms.functional.normalize(pixels / 255, mean, std)
        allowed = expected.abs() * torch.finfo(batch.dtype).eps / 2 + SUMMATION_ERROR / min(std)
    error = (batch.cpu().double() - expected).abs()
    assert (error <= allowed).all(), f"the worst error is {error.max()}"


@pytest.fixture(params=["kernel", "torch operators"])
def either_path(request, monkeypatch):
    if request.param != "kernel":
        monkeypatch.setattr(_batch, "_has_kernel", lambda recipe: False)


@pytest.fixture(scope="module")
def mixed():
    """Files of many sizes, with crops and flips."""
    random = np.random.default_rng(0)
    sizes = [(1, 1), (1, 40), (40, 1), (24, 24), *random.integers(2, 150, (12, 2)).tolist()]
    crops = []
    for height, width in sizes:
        top, left = int(random.integers(height)), int(random.integers(width))
        extent = random.integers(1, [height - top + 1, width - left + 1]).tolist()
        crops.append((top, left, *extent) if len(crops) % 3 else None)
    files = [noisy_file(*size, seed) for seed, size in enumerate(sizes)]
    return files, crops, (random.random(len(sizes)) < 0.5).tolist()


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATS], ids=str)
@pytest.mark.parametrize("size", [(24, 24), (2, 3), (37, 261)], ids=str)
def test_batch_is_torchvisions_rounded_once(device, mixed, size, dtype):
    files, crops, flips = mixed
    statistics = {} if dtype == torch.uint8 else {"mean": MEAN, "std": STD}
    with poisoned_outputs(device):
        batch = decode_resized(
            files, size, crops=crops, flips=flips, dtype=dtype, device=device, **statistics
        )
    assert (batch.dtype, batch.device.type) == (dtype, device)
    assert_rounded_once(batch, expected_batch(files, size, crops, flips), **statistics)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [40, 120])
@pytest.mark.parametrize("size", [(37, 24), (19, 261)], ids=str)
def test_large_batch_has_the_pixels_of_a_small_one(mixed, size, copies):
    """Its thread blocks make several rows each."""

    def batch(copies):
        files, crops, flips = (each * copies for each in mixed)
        with poisoned_outputs("cuda"):
            return decode_resized(files, size, crops=crops, flips=flips, device="cuda")

    assert torch.equal(batch(copies), batch(1).repeat(copies, 1, 1, 1))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("source", "size"),
    [
        ((9, 5000), (4, 3)),  # A pixel's taps span several of the GPU's chunks.
        ((9, 5000), (5, 600)),
        ((3000, 7), (2, 7)),
        ((300, 400), (1, 1)),
        ((2, 65500), (2, 16384)),  # The largest positions.
        ((3, 2), (2, 16384)),
    ],
    ids=str,
)
def test_extreme_scales_match(device, source, size):
    files, flips = [noisy_file(*source)] * 2, [False, True]
    batch = decode_resized(files, size, flips=flips, device=device)
    assert_rounded_once(batch, expected_batch(files, size, flips=flips))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_torch_operators_agree_with_the_kernel(device, mixed, monkeypatch, dtype):
    files, crops, flips = mixed
    options = {"crops": crops, "flips": flips, "dtype": dtype, "device": device}
    options |= {} if dtype == torch.uint8 else {"mean": MEAN, "std": STD}
    expected = decode_resized(files, (20, 30), **options)
    monkeypatch.setattr(_batch, "_has_kernel", lambda recipe: False)
    # Torch finds each tap's position in float32, so its weights are off by an ulp of the side.
    allowed = 1 if dtype == torch.uint8 else 150 * torch.finfo(dtype).eps / min(STD)
    actual = decode_resized(files, (20, 30), **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=allowed)


def test_uint8_is_within_one_level_of_torchvisions_integer_resize(device):
    file = noisy_file(120, 160)
    expected = transforms.functional.resize(libjpeg(file), (56, 56))
    batch = decode_resized([file], 56, dtype=torch.uint8, device=device)
    torch.testing.assert_close(batch[0].cpu(), expected, rtol=0, atol=1)


def test_crop_of_the_batchs_size_is_copied_exactly(device):
    file = noisy_file(40, 50)
    batch = decode_resized(
        [file], (17, 33), crops=[(3, 5, 17, 33)], dtype=torch.uint8, device=device
    )
    assert torch.equal(batch[0].cpu(), libjpeg(file)[:, 3:20, 5:38])


def test_grey_cmyk_and_progressive_files_share_a_batch(device):
    files = [photo(mode="L"), photo(mode="CMYK"), photo(progressive=True), photo()]
    assert_rounded_once(decode_resized(files, 20, device=device), expected_batch(files, (20, 20)))


def test_crops_may_come_from_a_function_of_the_image(device):
    files, boxes = [photo(30, 70), photo(90, 40)], []

    def choose(image):
        boxes.append(transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)))
        return boxes[-1]

    batch = decode_resized(files, 16, crops=choose, device=device)
    assert_rounded_once(batch, expected_batch(files, (16, 16), boxes))


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_arguments_may_be_tensors_or_arrays(convert):
    plain = {"crops": [(1, 2, 30, 20)], "flips": [True], "mean": [0.5, 0.25, 0], "std": 0.25}
    converted = {name: convert(value) for name, value in plain.items()}
    batch = decode_resized([photo()], convert([8, 9]), **converted)
    assert torch.equal(batch, decode_resized([photo()], (8, 9), **plain))


def test_crops_are_of_the_oriented_image(device):
    file = with_segment(photo(20, 50), 0xE1, exif(6))
    options = {"crops": [(30, 0, 20, 10)], "dtype": torch.uint8, "apply_exif_orientation": True}
    batch = decode_resized([file], (20, 10), device=device, **options)
    assert torch.equal(batch[0].cpu(), libjpeg(file).rot90(-1, (1, 2))[:, 30:, :10])


@pytest.mark.usefixtures("either_path")
def test_mask_marks_bad_files_and_their_places_are_zero(device):
    files, box = [photo(), b"junk", photo(seed=1), b""], (8, 8, 30, 30)
    options = {"mean": MEAN, "std": STD, "device": device}
    batch, sound = decode_resized(files, 12, crops=[box] * 4, on_error="mask", **options)
    assert (sound.tolist(), sound.device.type) == ([True, False, True, False], "cpu")
    assert torch.equal(batch[sound], decode_resized(files[::2], 12, crops=[box] * 2, **options))
    assert not batch[~sound].any()


def test_bad_file_raises_with_its_index(device):
    with pytest.raises(JpegError, match=r"^decode_resized: .*file 1: .*PNG"):
        decode_resized([photo(), photo(format="PNG")], 8, device=device)


def test_no_files_give_an_empty_batch(device):
    batch, sound = decode_resized([], (4, 5), device=device, on_error="mask")
    assert (batch.shape, batch.device.type, sound.shape) == ((0, 3, 4, 5), device, (0,))


def test_threads_do_not_change_the_batch(mixed):
    batches = []
    for count in 1, 5:
        with threads(count):
            batches.append(decode_resized(mixed[0][4:6], 45))
    assert torch.equal(*batches)


@pytest.mark.filterwarnings("error::UserWarning:torch._dynamo")
def test_compiled_function_may_call_it():
    def prepare(files):
        return decode_resized(files, 8, flips=[True]) * 2

    compiled = torch.compile(prepare, backend="eager")
    for files in [photo()], [photo(30, 20, seed=1)]:
        assert torch.equal(compiled(files), prepare(files))


def test_runs_as_a_dataloaders_collate_function():
    files = [photo(seed=seed) for seed in range(4)]
    expected = decode_resized(files, 8)
    loader = DataLoader(
        files,
        batch_size=2,
        num_workers=1,
        collate_fn=lambda batch: decode_resized(batch, 8),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert torch.equal(torch.cat(list(loader)), expected)


@pytest.mark.gpu
def test_calls_queued_on_a_busy_side_stream_keep_their_own_crops():
    image = libjpeg(noisy_file(40, 40)).contiguous().cuda()
    batches = torch.zeros(8, 1, 3, 16, 16, dtype=torch.uint8, device="cuda")
    with side_stream():
        torch.cuda._sleep(50_000_000)
        late = image.clone()
        for top, batch in enumerate(batches):
            crop = np.array([top, 0, 16, 16, 0])
            _native.ops._resize_into([late], crop.ctypes.data, [1, 1, 1, 0, 0, 0], 0, 1, batch)
        expected = torch.stack([image[None, :, top : top + 16, :16] for top in range(8)])
        assert torch.equal(batches, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"files": b"one file"}, TypeError, "files must be a list or a tuple, got bytes"),
        ({"size": 0}, ValueError, "size must be .* from 1 to 16384, got 0"),
        ({"size": (8, 16385)}, ValueError, r"size must be .* got \(8, 16385\)"),
        ({"size": (8, 8, 8)}, ValueError, r"size must be .* got \(8, 8, 8\)"),
        ({"size": 8.5}, TypeError, "size must hold integers, got .*8.5"),
        ({"crops": []}, ValueError, "crops must have 1 entries, like files, got 0"),
        ({"crops": [(0, 0, 49, 64)]}, ValueError, r"the crop of file 0 .* 48 .*\(0, 0, 49, 64\)"),
        ({"crops": [(0, -1, 8, 8)]}, ValueError, r"the crop of file 0 .*\(0, -1, 8, 8\)"),
        ({"crops": [(0, 0, 8, 0)]}, ValueError, "the crop of file 0 .* not empty"),
        ({"crops": [(0, 0, 8)]}, ValueError, r"the crop of file 0 .*\(0, 0, 8\)"),
        ({"crops": [(0, 0, 0.5, 1)]}, TypeError, "the crop of file 0 must hold integers"),
        ({"flips": True}, TypeError, "flips must have an entry for each file, got True"),
        ({"flips": [0.5]}, ValueError, "flips must hold bools, got 0.5 for file 0"),
        ({"flips": torch.tensor([[False]])}, ValueError, r"flips must hold bools, got \[False\]"),
        ({"mean": (0, 1)}, ValueError, r"mean must be one finite number or three, got \(0, 1\)"),
        ({"mean": float("nan")}, ValueError, "mean must be one finite .* got nan"),
        ({"mean": "imagenet"}, TypeError, "mean must be one number or three, got 'imagenet'"),
        ({"std": (1, 0, 1)}, ValueError, "std must not be zero"),
        ({"std": 1, "dtype": torch.uint8}, ValueError, "mean and std need a floating-point"),
        ({"dtype": torch.float64}, ValueError, "dtype must be .* got torch.float64"),
        ({"dtype": "float32"}, ValueError, "dtype must be .* got 'float32'"),
        ({"on_error": "none"}, ValueError, "on_error must be 'raise' or 'mask', got 'none'"),
    ],
)
def test_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=f"^decode_resized: {message}"):
        decode_resized(**{"files": [photo()], "size": 8} | arguments)


@pytest.mark.any_torch
def test_example_classifies_a_folder(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "model")
    (tmp_path / "a.jpg").write_bytes(photo())
    (tmp_path / "b.JPEG").write_bytes(b"junk")
    arguments = [str(tmp_path), "--model", str(tmp_path / "model")]
    runpy.run_path(str(EXAMPLE))["main"]([*arguments, "--device", "cpu"])
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("a.jpg: LABEL_")
    assert second == "b.JPEG: bad file"
