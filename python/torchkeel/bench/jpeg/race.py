"""Checks some contenders on one case, then times them in turns."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchkeel.bench import timing
from torchkeel.bench.jpeg import pictures
from torchkeel.bench.jpeg.contenders import CONTENDERS, Contender
from torchkeel.bench.report import problem_of
from torchkeel.bench.tolerance import Mismatch
from torchkeel.image import record_outcomes

# Other decoders upsample chroma otherwise, which moves a photograph's mean by a level or two.
# Swapped channels or unfinished pixels move it by tens.
MEAN_DIFFERENCE_LIMIT = 8


@dataclass(frozen=True)
class Case:
    files: list[bytes]  # Distinct. They are repeated to make up the images.
    images: int
    batch: int  # Images in a call.
    threads: int


@dataclass
class Entry:
    """One contender's showing."""

    milliseconds: float | None = None  # For a call.
    images_per_second: float | None = None
    equal_images: int | None = None  # Those with just libjpeg-turbo's pixels.
    worst_difference: int | None = None
    backends: dict[str, int] = field(default_factory=dict)  # The images that each of ours took.
    problem: str | None = None


def race(case: Case, names: Sequence[str], repeats: int) -> dict[str, Entry]:
    torch.set_num_threads(case.threads)
    # Every image has bytes of its own, so that no cache knows of the repeats.
    files = [
        torch.frombuffer(bytearray(case.files[index % len(case.files)]), dtype=torch.uint8)
        for index in range(case.images)
    ]
    batches = [files[start : start + case.batch] for start in range(0, len(files), case.batch)]
    expected = [pictures.reference(file) for file in case.files]

    entries, turns = {}, {}
    for name in names:
        try:
            contender = CONTENDERS[name]()
            entries[name] = _check(contender, batches, expected)
            turns[name] = functools.partial(_take_turn, contender, batches)
        except Exception as error:
            entries[name] = Entry(problem=problem_of(error))
    # By the wall clock on either device, since the host's share is part of the work.
    for name, (milliseconds,) in timing.take_turns(turns, repeats, "cpu").items():
        entries[name].milliseconds = milliseconds / len(batches)
        entries[name].images_per_second = case.images / milliseconds * 1e3
    return entries


def why_no_nvjpeg() -> str | None:
    file = torch.frombuffer(bytearray(pictures.generate(64, 64, seed=0)), dtype=torch.uint8)
    try:
        with record_outcomes() as outcomes:
            CONTENDERS["nvjpeg"]().decode([file])
    except (RuntimeError, ValueError) as error:
        return str(error)
    return outcomes[0].declined


def _take_turn(contender: Contender, batches: list[list[Tensor]], _: timing.Mark) -> object:
    return [_finish(contender, batch) for batch in batches]


def _finish(contender: Contender, batch: list[Tensor]) -> Sequence[Tensor]:
    images = contender.decode(batch)
    timing.synchronize(contender.device)
    return images


def _check(contender: Contender, batches: list[list[Tensor]], expected: list[Tensor]) -> Entry:
    expected = [image.to(contender.device) for image in expected]
    with record_outcomes() as outcomes:
        images = [image for batch in batches for image in _finish(contender, batch)]
    if len(images) != sum(map(len, batches)):
        raise Mismatch(f"{len(images)} images for {sum(map(len, batches))} files")
    worst = [
        _worst_difference(index, image, expected[index % len(expected)], contender.is_exact)
        for index, image in enumerate(images)
    ]
    return Entry(
        equal_images=worst.count(0),
        worst_difference=max(worst),
        backends=dict(collections.Counter(outcome.backend for outcome in outcomes)),
    )


def _worst_difference(index: int, image: Tensor, expected: Tensor, is_exact: bool) -> int:
    if (image.shape, image.device) != (expected.shape, expected.device):
        raise Mismatch(f"image {index} is not {list(expected.shape)} on {expected.device}")
    if torch.equal(image, expected):
        return 0
    difference = torch.maximum(image, expected) - torch.minimum(image, expected)
    worst, mean = int(difference.max()), float(difference.mean(dtype=torch.float32))
    if is_exact or mean > MEAN_DIFFERENCE_LIMIT:
        raise Mismatch(
            f"image {index} differs from libjpeg-turbo's by up to {worst}, {mean:.2g} on average"
        )
    return worst
