"""A file that has lost pixels is an error, and one that has them all decodes, on every device."""

import base64
import functools
import re

import numpy as np
import pytest
import torch
from decoding import assert_none, decode, difference
from encoder import Layout, encode, segment
from samples import SAMPLINGS, SCANS, libjpeg, noise, patches, photo, save

from torchkeel.image import JpegError, decode_jpeg, decode_resized, jpeg_info

END, SCAN = b"\xff\xd9", b"\xff\xda"
KINDS = {
    "baseline": lambda: photo(64, 80),
    "optimised": lambda: photo(64, 80, optimize=True),
    "dense": lambda: save(noise(np.random.default_rng(0), 32, 40), quality=100, subsampling=0),
    "grey": lambda: photo(64, 80, mode="L"),
    "restarts": lambda: photo(64, 80, restart_marker_blocks=3),
    "three scans": lambda: encode(
        patches(np.random.default_rng(0), 64, 80), Layout(SAMPLINGS["4:2:0"], SCANS[0])
    ),
    "CMYK": lambda: photo(40, 48, mode="CMYK"),
    "progressive": lambda: photo(64, 80, progressive=True),
    "progressive with restarts": lambda: photo(64, 80, progressive=True, restart_marker_rows=1),
}
ENDINGS = {
    "nothing": b"",
    "half a marker": b"\xff",
    "a zeroed marker": bytes(2),
    "zeros": bytes(5000),
    "zeros and a marker": bytes(5000) + END,
    "erased flash": b"\xff" * 5000,
    "text": b"--boundary\r\n",
    "stray bytes": b"\x12\x34\x56" + END,
    "a restart marker": b"\xff\xd0" + END,
    "an unknown marker": b"\xff\x42" + END,
    "half a comment": segment(0xFE, b"a comment")[:7],
    "a broken table": segment(0xC4, b"\x77") + END,
    "a scan header": SCAN + END,
    "the next frame": photo(8, 8),
}

# photo(24, 32, mode="L", quality=60), through `jpegtran -arithmetic`.
ARITHMETIC = base64.b64decode(
    "/9j/2wBDAA0JCgsKCA0LCgsODg0PEyAVExISEyccHhcgLikxMC4pLSwzOko+MzZGNywtQFdBRkxOUlNSMj5aYVpQYEpR"
    "Uk//yQALCAAYACABAREA/8wABgAQEAX/2gAIAQEAAD8A/cKAE/UEtkFrTZ/f/kNJUaxD7EdDrh9tUxp3BNnDihZs+hJP"
    "5OrRdS+5Zw01dW036CKBXFAbwFj5584e3fTSs1vca9VT/9k="
)


@functools.cache
def sound(kind):
    return KINDS[kind]()


def starts_of(pattern, file):
    return [found.start() for found in re.finditer(pattern, file)]


def assert_refused(files, device, cause):
    _, outcomes = decode(files.values(), device)
    assert_none(
        {
            name: None if re.search(cause, outcome.error or "") else str(outcome)
            for name, outcome in zip(files, outcomes, strict=True)
        }
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("partial", [False, True])
def test_whole_file_decodes_whatever_follows_its_data(device, kind, partial):
    file = sound(kind)
    files = [file[:-2] + ending for ending in ENDINGS.values()]
    images, outcomes = decode(files, device, partial=partial)
    assert_none({n: difference(i, libjpeg(file)) for n, i in zip(ENDINGS, images, strict=True)})
    assert {outcome.backend for outcome in outcomes} == {jpeg_info(file, device=device).backend}


def test_megabytes_of_stray_zeros_may_precede_a_restart_marker(device):
    file = save(noise(np.random.default_rng(0), 512, 1536), quality=100, restart_marker_rows=8)
    padded = [file.replace(bytes([0xFF, m]), bytes(2**21) + bytes([0xFF, m])) for m in (0xD0, 0xD2)]
    assert len(file) > 2**20
    images, outcomes = decode([file, *padded], device)
    assert_none({index: difference(image, libjpeg(file)) for index, image in enumerate(images)})
    assert {outcome.backend for outcome in outcomes} == {device}


def test_flat_picture_whose_data_ends_in_zeros_needs_no_end_marker(device):
    pages = [np.full((3, 64, 8 * blocks), 255, np.uint8) for blocks in range(8, 12)]
    files = [save(page, "L", quality=q, optimize=True) for page in pages for q in range(20, 99, 6)]
    files = [file for file in files if file.endswith(bytes(8) + END)]
    assert files
    for ending in b"", bytes(2):
        images, _ = decode([file[:-2] + ending for file in files], device)
        assert_none(dict(enumerate(map(difference, images, map(libjpeg, files)))))


@pytest.mark.parametrize("kind", KINDS)
def test_file_cut_anywhere_is_refused_however_it_ends(device, kind):
    file = sound(kind)
    lengths = [*range(file.index(SCAN) + 14, len(file) - 2, 7), len(file) - 3]
    assert_refused({n: file[:n] for n in [*range(1, 700, 13), *lengths]}, device, "cut off|FF D8")
    assert_refused({n: file[:n] + END for n in lengths}, device, ".")
    # Zeros in the place of the last few blocks can make a whole file of another picture.
    zeroed = {n: file[:n].ljust(len(file), b"\0") for n in lengths if n < len(file) - 100}
    assert_refused(zeroed, device, ".")


@pytest.mark.parametrize("kind", ["three scans", "progressive"])
def test_file_that_lacks_any_one_scan_is_refused(device, kind):
    file = sound(kind)
    starts = starts_of(SCAN, file)
    ends = [start + 2 + starts_of(rb"\xff[\xc4\xda\xd9]", file[start + 2 :])[0] for start in starts]
    files = {s: file[:s] + file[e:] for s, e in zip(starts, ends, strict=True)}
    files |= {f"all from {start}": file[:start] + END for start in starts[1:]}
    assert_refused(files, device, "needs more")
    assert all(image is not None for image in decode(files.values(), device, partial=True)[0])
    with pytest.raises(JpegError, match="needs more"):
        jpeg_info(file[: starts[1]] + END)
    assert jpeg_info(file[: starts[1]] + END, partial=True).scans == 1


@pytest.mark.parametrize("kind", ["restarts", "progressive with restarts"])
def test_file_that_lacks_a_restart_interval_or_its_last_byte_is_refused(device, kind):
    file = sound(kind)
    first, second = file.index(b"\xff\xd1"), file.index(b"\xff\xd2")
    assert_refused({"interval": file[:first] + file[second:]}, device, "restart marker is missing")
    assert_refused({"byte": file[: first - 1] + file[first:]}, device, "data ends before")


@pytest.mark.parametrize("rows", [0, 4])
def test_sector_of_zeros_is_refused_even_where_it_gives_enough_blocks(device, rows):
    picture = noise(np.random.default_rng(0), 64, 64)
    file = save(picture, "L", quality=100, restart_marker_rows=rows)
    files = {at: file[:at] + bytes(512) + file[at + 512 :] for at in range(400, 2400, 37)}
    files["to the marker"] = file[:-600] + bytes(598) + END
    assert_refused(files, device, "damaged")


@pytest.mark.parametrize("height", [16, 400])  # libjpeg-turbo is silent unless the end is near.
def test_invalid_code_is_refused(device, height):
    file = photo(height, 400)
    place = file.index(SCAN) + 200
    assert_refused({"ones": file[:place] + b"\xff\0" * 6 + file[place:]}, device, "invalid code")


def test_arithmetic_data_must_reach_the_images_end_and_a_marker(device):
    pixels = libjpeg(photo(24, 32, mode="L", quality=60))
    top_of_a_tall_picture = ARITHMETIC.replace(b"\x08\x00\x18\x00\x20", b"\x08\x10\x00\x00\x20")
    files = {"tall": top_of_a_tall_picture, "no marker": ARITHMETIC[:-2]}
    assert_refused(files, device, "partial=True")
    (tall, bare), _ = decode(files.values(), device, partial=True)
    (whole, filled), _ = decode([ARITHMETIC, ARITHMETIC[:-2] + b"\xff" + END], device)
    assert all(torch.equal(image, pixels) for image in (tall[:, :24], bare, whole, filled))


@pytest.mark.parametrize("ending", [b"", END, bytes(3000)], ids=["nothing", "marker", "zeros"])
def test_partial_image_has_the_rows_that_are_left_and_then_grey(device, ending):
    file = photo(160, 80)
    half = file[: len(file) // 2] + ending
    with pytest.raises(JpegError, match=r"cut off.*partial=True"):
        decode_jpeg(half, device=device)
    image = decode_jpeg(half, device=device, partial=True).cpu()
    assert torch.equal(image[:, :32], libjpeg(file)[:, :32])
    assert (image[:, 112:] == 128).all()


def test_partial_progressive_image_has_the_scans_before_the_damage(device):
    file = sound("progressive")
    start = starts_of(SCAN, file)[4]
    table = file.rindex(b"\xff\xc4", 0, start)
    files = {
        "cut in a table": file[: table + 9],
        "cut in a header": file[: start + 5],
        "an unknown marker": file[:start] + b"\xff\xf1" + file[start:],
        "a band past the block": file[: start + 8] + b"\x70" + file[start + 9 :],
    }
    assert_refused(files, device, ".")
    images, _ = decode(files.values(), device, partial=True)
    expected = libjpeg(file[:table] + END)
    assert_none({n: difference(i, expected) for n, i in zip(files, images, strict=True)})


def test_file_with_no_image_data_is_an_error_even_if_partial(device):
    with pytest.raises(JpegError, match="cut off"):
        decode_jpeg(photo()[:100], device=device, partial=True)


def test_resized_batch_marks_a_file_that_has_lost_pixels(device):
    file = photo()
    files = [file[: len(file) * 2 // 3] + END, file[:-2]]
    for partial in False, True:
        _, is_sound = decode_resized(files, 8, device=device, on_error="mask", partial=partial)
        assert is_sound.tolist() == [partial, True]
