"""One case's files in host memory, and the check of a contender's images."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.bench import timing
from torchkeel.bench.case import Json, Run
from torchkeel.bench.jpeg import pictures
from torchkeel.testing.tolerance import Mismatch

# Other decoders upsample chroma otherwise, which moves a photograph's mean by a level or two.
# Swapped channels or unfinished pixels move it by tens.
MEAN_DIFFERENCE_LIMIT = 8


class Load(NamedTuple):
    files: list[bytes]  # Distinct. They are repeated to make up the images.
    images: int
    batch: int  # Images in a call.
    threads: int

    @property
    def mean_bytes(self) -> int:
        return sum(map(len, self.files)) // len(self.files)


class Problem:
    def __init__(self, load: Load) -> None:
        torch.set_num_threads(load.threads)
        self.load = load
        # Every image has bytes of its own, so that no cache knows of the repeats.
        self.files = [
            torch.frombuffer(bytearray(load.files[index % len(load.files)]), dtype=torch.uint8)
            for index in range(load.images)
        ]
        self._expected = [pictures.reference(file) for file in load.files]

    def run(
        self,
        decode: Callable[[list[Any]], Sequence[Any]],
        device: str,
        is_exact: bool = False,  # Whether it promises libjpeg-turbo's pixels.
        files: list[Any] | None = None,  # In the decoder's own form.
        as_tensor: Callable[[Any], Tensor] = torch.as_tensor,
    ) -> Run:
        files, size = files or self.files, self.load.batch
        batches = [files[start : start + size] for start in range(0, len(files), size)]

        def turn() -> list[Any]:
            images: list[Any] = []
            for batch in batches:
                images += decode(batch)
                timing.synchronize(device)
            return images

        def check(images: list[Any]) -> Json:
            return self._check([*map(as_tensor, images)], device, is_exact)

        return Run([turn], check, figures=self.rates)

    def rates(self, entry: Json) -> Json:
        """A turn makes a call for each batch."""
        calls = math.ceil(self.load.images / self.load.batch)
        per_call = {unit: entry[unit] / calls for unit in ("milliseconds", "microseconds")}
        return {**per_call, "images_per_second": self.load.images / entry["milliseconds"] * 1e3}

    def _check(self, images: list[Tensor], device: str, is_exact: bool) -> Json:
        if len(images) != len(self.files):
            raise Mismatch(f"{len(images)} images for {len(self.files)} files")
        expected = [image.to(device) for image in self._expected]
        worst = [
            _worst_difference(index, image, expected[index % len(expected)], is_exact)
            for index, image in enumerate(images)
        ]
        return {"equal_images": worst.count(0), "worst_difference": max(worst)}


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
