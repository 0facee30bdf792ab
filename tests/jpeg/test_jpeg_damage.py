"""Damaged streams. Every device gives the same pixels, or the same error."""

import contextlib
import functools
import re

import numpy as np
import pytest
from decoding import assert_none, decode, difference
from encoder import Layout, encode, segments
from samples import SAMPLINGS, SCANS, libjpeg, noise, patches, photo, save

END = b"\xff\xd9"
MAX_PIXELS = 2**20  # A damaged header may ask for any size.


def data_start(file):
    return list(segments(file))[-1][2]


def in_data(random, file):
    return int(random.integers(data_start(file), len(file) - 2))


def at_restart(random, file):
    """A restart marker's place, or any place if there is none."""
    start = data_start(file)
    places = [start + found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", file[start:])]
    return int(random.choice(places)) if places else in_data(random, file)


def splice(file, place, removed, added=b""):
    return file[:place] + added + file[place + removed :]


def flip_bit(random, file, place):
    return splice(file, place, 1, bytes([file[place] ^ 1 << int(random.integers(8))]))


def restart(random):
    return bytes([0xFF, 0xD0 + random.integers(8)])


def junk(random):
    return random.bytes(random.integers(1, 300)).replace(b"\xff", b"\xff\0")


DAMAGES = {
    "flipped bit": lambda r, f: flip_bit(r, f, in_data(r, f)),
    "flipped bit in the last bytes": lambda r, f: flip_bit(r, f, len(f) - int(r.integers(1, 7))),
    "flipped bit in the header": lambda r, f: flip_bit(r, f, int(r.integers(data_start(f)))),
    "bytes lost": lambda r, f: splice(f, in_data(r, f), r.integers(1, 40)),
    "junk within": lambda r, f: splice(f, in_data(r, f), 0, junk(r)),
    "junk before the end": lambda r, f: splice(f, len(f) - 2, 0, junk(r)),
    "junk before a restart": lambda r, f: splice(f, at_restart(r, f), 0, junk(r)),
    "junk for data": lambda r, f: f[: data_start(f)] + r.bytes(len(f)).replace(b"\xff", b"") + END,
    "zeros": lambda r, f: splice(f, in_data(r, f), 200, bytes(200)),
    "ones, which are no code": lambda r, f: splice(f, in_data(r, f), 0, b"\xff\0" * 9),
    "fill bytes within": lambda r, f: splice(f, in_data(r, f), 0, b"\xff" * 5 + b"\0"),
    "stray marker": lambda r, f: splice(f, in_data(r, f), 0, bytes([0xFF, r.integers(1, 255)])),
    "dropped restart": lambda r, f: splice(f, at_restart(r, f), 2),
    "misnumbered restart": lambda r, f: splice(f, at_restart(r, f), 2, restart(r)),
    "extra restart": lambda r, f: splice(f, in_data(r, f), 0, restart(r)),
    "restart before the end": lambda r, f: splice(f, len(f) - 2, 0, restart(r)),
    "byte lost before a restart": lambda r, f: splice(f, at_restart(r, f) - 1, 1),
    "restarts for data": lambda r, f: (
        f[: data_start(f)]
        + b"".join(bytes([0xFF, 0xD0 + i % 8]) for i in range(r.integers(500)))
        + END
    ),
    "cut": lambda r, f: f[: in_data(r, f)],
    "cut in the last bytes": lambda r, f: f[: -int(r.integers(1, 5))],
    "cut and ended": lambda r, f: f[: in_data(r, f)] + END,
    "last bytes lost": lambda r, f: f[: -int(r.integers(3, 6))] + END,
    "no data": lambda r, f: f[: data_start(f)] + END[: r.integers(3)],
    "second scan": lambda r, f: f[:-2] + f[list(segments(f))[-1][1] :],
}


@functools.cache
def sound_files():
    random = np.random.default_rng(0)
    layouts = [
        Layout(SAMPLINGS["4:2:0"]),
        Layout(SAMPLINGS["4:4:4"], restart_interval=5, tables="optimised"),
        Layout(SAMPLINGS["4:2:2"], restart_interval=1, tables="long"),
        Layout(SAMPLINGS["grey"], tables="even"),
        Layout(SAMPLINGS["mixed"], SCANS[0], restart_interval=4),
        Layout(SAMPLINGS["4:1:1"], SCANS[2]),
    ]
    return [encode(patches(random, 45, 70), layout) for layout in layouts]


def damaged(files, repeats):
    random = np.random.default_rng(1)
    return {
        f"file {index}, {name}, {repeat}": damage(random, file)
        for index, file in enumerate(files)
        for name, damage in DAMAGES.items()
        for repeat in range(repeats)
    }


def long_files():
    picture = noise(np.random.default_rng(2), 280, 300)
    return [save(picture, quality=100, subsampling=0, restart_marker_rows=n) for n in (0, 2)]


def assert_same_as_cpu(files, mode, **options):
    files = {"sound": photo(), **files, "sound too": photo(seed=1)}
    images, outcomes = decode(files.values(), "cuda", mode, max_pixels=MAX_PIXELS, **options)
    expected, causes = decode(files.values(), "cpu", mode, max_pixels=MAX_PIXELS, **options)
    assert outcomes[0].backend == outcomes[-1].backend == "cuda"
    assert_none(
        {
            f"{name}, {outcome}": difference(image, right)
            or (outcome.error != cause.error and f"the CPU says: {cause.error}")
            for name, image, outcome, right, cause in zip(
                files, images, outcomes, expected, causes, strict=True
            )
        }
    )


def test_partial_image_is_what_libjpeg_turbo_makes_of_the_damage():
    files = damaged(sound_files(), repeats=3)
    images, _ = decode(files.values(), "cpu", max_pixels=MAX_PIXELS, partial=True)
    problems = {}
    for (name, file), image in zip(files.items(), images, strict=True):
        # libjpeg-turbo takes zero fill for data, and decodes an MCU with fill bytes twice.
        if image is not None and not file.endswith(bytes(3)) and "fill bytes" not in name:
            with contextlib.suppress(OSError):  # Pillow reads headers itself, and more strictly.
                problems[name] = difference(image, libjpeg(file))
    assert len(problems) > len(files) / 2
    assert_none(problems)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["GRAY", "RGB"])
@pytest.mark.parametrize("partial", [False, True])
def test_gpu_gives_just_what_the_cpu_gives(mode, partial):
    assert_same_as_cpu(damaged(sound_files(), repeats=10), mode, partial=partial)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("partial", [False, True])
def test_gpu_gives_just_what_the_cpu_gives_for_progressive_cmyk_and_flat_files(partial):
    files = [photo(progressive=True), photo(progressive=True, restart_marker_blocks=2)]
    files += [photo(mode="CMYK"), save(np.tile(noise(np.random.default_rng(4), 8, 8), (1, 30, 30)))]
    assert_same_as_cpu(damaged(files, repeats=6), "RGB", partial=partial)


@pytest.mark.gpu
def test_gpu_gives_just_what_the_cpu_gives_for_long_streams():
    assert_same_as_cpu(damaged(long_files(), repeats=2), "RGB")


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_gpu_stays_within_its_memory():
    assert_same_as_cpu(damaged(sound_files(), repeats=1), "RGB")
    random = np.random.default_rng(3)
    for name in "junk for data", "dropped restart", "cut and ended", "no data":
        assert_same_as_cpu({name: DAMAGES[name](random, long_files()[1])}, "RGB")
