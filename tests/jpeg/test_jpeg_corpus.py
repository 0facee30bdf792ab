"""Real files against torchvision's CPU decoder.

The folder is TORCHKEEL_JPEG_CORPUS, else ../shared/jpeg beside the checkout.
"""

import contextlib
import functools
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from decoding import assert_none, decode, difference
from encoder import Layout, encode, segments
from samples import MODES, SAMPLINGS, as_tensor, libjpeg, noise

torchvision = pytest.importorskip("torchvision")

DEFAULT = Path(__file__).parents[3] / "shared" / "jpeg"
CORPUS = Path(os.environ.get("TORCHKEEL_JPEG_CORPUS", DEFAULT))
FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
LOSSY_HUFFMAN, LOSSLESS_ARITHMETIC = (0xC0, 0xC1, 0xC2), 0xCB
LACKS_A_SCAN = "odd/partial_progressive.jpg"

pytestmark = [
    pytest.mark.skipif(not CORPUS.is_dir(), reason=f"there is no corpus at {CORPUS}"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torchvision"),
]


class Frame(NamedTuple):
    marker: int
    precision: int
    height: int
    components: int


def frame_of(file):
    """Read here, so that the parser under test has no say in what is expected of it."""
    marker, start, _ = next(found for found in segments(file) if found[0] in FRAME_MARKERS)
    return Frame(marker, *struct.unpack_from(">BHxxB", file, start + 4))


@functools.cache
def corpus():
    return {
        str(path.relative_to(CORPUS)): path.read_bytes() for path in sorted(CORPUS.rglob("*.jpg"))
    }


@functools.cache
def torchvision_rounds_440_as_today():
    """Some of its wheels hold libjpeg-turbo 2.0.0, which rounded 4:4:0 upsampling otherwise."""
    file = encode(noise(np.random.default_rng(0), 16, 16), Layout(SAMPLINGS["4:4:0"]))
    return torch.equal(torchvision.io.decode_jpeg(as_tensor(file)), libjpeg(file))


def has_440_component(file):
    _, start, end = next(found for found in segments(file) if found[0] in FRAME_MARKERS)
    factors = np.array([divmod(byte, 16) for byte in file[start + 11 : end : 3]])
    return (factors * (1, 2) == factors.max(axis=0)).all(axis=1).any()


def torchvisions(file, mode, **options):
    """None if it refuses the file."""
    if has_440_component(file) and not torchvision_rounds_440_as_today():
        return libjpeg(file, mode)
    with contextlib.suppress(RuntimeError):
        return torchvision.io.decode_jpeg(as_tensor(file), mode, **options)
    return None


def cause_of_refusal(frame):
    if frame.height == 0:
        return "height|arithmetic"
    if frame.marker == LOSSLESS_ARITHMETIC:
        return "lossless with arithmetic"
    return f"{frame.precision}-bit" if frame.precision > 8 else "lossless"


def lossless_difference(name, image, mode):
    """For the files that torchvision refuses and that are decoded here."""
    frame = frame_of(corpus()[name])
    if frame.precision == 8:
        return difference(image, libjpeg(corpus()[name], mode, draft=False))
    # These hold the picture of their 8-bit sibling, with fewer levels.
    sibling = corpus()[name.replace(f"x{frame.precision}_", "x8_")]
    expected = libjpeg(sibling, mode, draft=False) / 255 * (2**frame.precision - 1)
    is_close = image.shape == expected.shape and (image - expected).abs().max() < 1
    return None if is_close else "it is not its 8-bit sibling's picture"


def problem_of(name, image, outcome, device, mode):
    frame = frame_of(corpus()[name])
    expected = torchvisions(corpus()[name], mode)
    if expected is None and image is None:
        return None if re.search(cause_of_refusal(frame), outcome.error) else outcome.error
    is_ours = frame.marker in LOSSY_HUFFMAN and frame.components != 2 and name != LACKS_A_SCAN
    if outcome.error or outcome.backend != (device if is_ours else "cpu"):
        return str(outcome)
    if outcome.backend != device and not outcome.declined:
        return "it went to the CPU without a reason"
    if expected is None:
        return lossless_difference(name, image, mode)
    return difference(image, expected)


@pytest.mark.parametrize("mode", MODES)
def test_every_file_gives_torchvisions_bytes_or_its_cause(device, mode):
    images, outcomes = decode(corpus().values(), device, mode, partial=True)
    assert_none(
        {
            name: problem_of(name, image, outcome, device, mode)
            for name, image, outcome in zip(corpus(), images, outcomes, strict=True)
        }
    )


def test_only_the_file_that_lacks_a_scan_needs_partial(device):
    _, outcomes = decode(corpus().values(), device)
    lost = {n for n, o in zip(corpus(), outcomes, strict=True) if "partial=" in (o.error or "")}
    assert lost == corpus().keys() & {LACKS_A_SCAN}


def test_orientations_are_torchvisions(device):
    files = {name: file for name, file in corpus().items() if name.startswith("orientation")}
    if not files:
        pytest.skip("the corpus has no folder of orientations")
    images, outcomes = decode(files.values(), device, apply_exif_orientation=True)
    assert {outcome.backend for outcome in outcomes} == {device}
    assert_none(
        {
            name: difference(image, torchvisions(file, "RGB", apply_exif_orientation=True))
            for (name, file), image in zip(files.items(), images, strict=True)
        }
    )
