"""`ImageLoader`. The user's own code runs on the user's thread, and the rest in a `Workshop`."""

import contextlib
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkeel._arguments import checked_size, positive_size

from . import _crops
from ._batch import Crops
from ._crops import Boxes
from ._lookahead import PrivateRandomness, ahead
from ._options import MAX_PIXELS, MAX_SCANS, Device, on_real_device, parse_options
from ._outcomes import name_of
from ._recipe import (
    INTERPOLATIONS,
    Box,
    PerChannel,
    Recipe,
    parse_box,
    parse_normalization,
    parse_size,
    plain,
    require_choice,
)
from ._workshop import Loaded, Opened, Workshop

_OP = "ImageLoader"
# Each takes GPU memory of its own. Three already keep the host and the GPU busy together.
_MOST_LANES = 4
_END = object()


class _Order(NamedTuple):
    """One batch of the source."""

    number: int
    files: list[object]
    others: tuple[Any, ...] | None  # None if the batch was only a list of files.
    seed: int


class ImageLoader:
    """Turns batches of files into batches of images, ahead of the loop that uses them.

    It reads, decodes, crops, resizes, flips and normalises on threads and CUDA streams of its own.
    PNG, WebP, GIF, BMP, TIFF and AVIF files go through Pillow. Random choices follow torch's seed,
    and do not depend on `prefetch` or `threads`.

    Args:
        batches: An iterable of `(files, *others)`, such as a `DataLoader` of paths and labels. A
            file is a path, bytes or a uint8 tensor. Each pass over the loader is one over this.
        size: The images' height and width, or one number for a square.
        crops: None for the whole image, "random" for torchvision's `RandomResizedCrop`, "center",
            or a function from an image's height and width to (top, left, height, width).
        flip: The probability that an image is mirrored from left to right.
        mean, std: One number or three. A float batch holds (pixel / 255 - mean) / std.
        dtype: float32, bfloat16, float16, or uint8 for pixels from 0 to 255.
        device: Where the images are decoded, and where they stay.
        interpolation: "bilinear" or "bicubic". Both are antialiased.
        memory_format: `torch.contiguous_format` or `torch.channels_last`.
        prefetch: How many batches are prepared beyond the one that the loop has.
        on_error: "raise", or "mask" to give a bad file an image of zeros. Each batch then ends with
            a bool [N] on the CPU that is false for the bad files.
        scale: The least and the greatest share of the image's area in a random crop.
        ratio: The least and the greatest width of a random crop, divided by its height.
        center_fraction: A central crop's share of the shorter side. The default is that of
            `Resize(256)` followed by `CenterCrop(224)`.
        threads: How many threads read and decode. By default `torch.get_num_threads()`, or under
            torchrun this process's share of the cores.
        generator: A CPU generator to take each pass's seed from, in place of torch's default one.

    The other arguments are `decode_jpeg`'s.

    Yields:
        `(images, *others)`, with images of shape [N, 3, height, width] and the others untouched.
        A batch that is only a list of files gives only the images.

    Raises:
        JpegError: In the loop, at the batch that has a bad file. It names the file.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        size: int | Sequence[int],
        *,
        crops: Literal["random", "center"] | Callable[[int, int], Box | None] | None = None,
        flip: float = 0.0,
        mean: PerChannel = None,
        std: PerChannel = None,
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        memory_format: torch.memory_format = torch.contiguous_format,
        prefetch: int = 2,
        on_error: Literal["raise", "mask"] = "raise",
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        center_fraction: float = 0.875,
        threads: int | None = None,
        generator: torch.Generator | None = None,
        apply_exif_orientation: bool = False,
        backend: str = "auto",
        max_pixels: int | None = MAX_PIXELS,
        max_scans: int | None = MAX_SCANS,
        partial: bool = False,
    ) -> None:
        if not isinstance(batches, Iterable) or isinstance(batches, str | bytes):
            raise TypeError(f"{_OP}: batches must be an iterable of batches, got {batches!r:.80}")
        if not callable(crops):
            require_choice(_OP, "crops, if not a function,", crops, (None, "random", "center"))
        require_choice(_OP, "interpolation", interpolation, INTERPOLATIONS)
        formats = torch.contiguous_format, torch.channels_last
        require_choice(_OP, "memory_format", memory_format, formats)
        require_choice(_OP, "on_error", on_error, ("raise", "mask"))
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"{_OP}: generator must be a torch.Generator, got {generator!r}")
        if generator is not None and generator.device.type != "cpu":
            raise ValueError(f"{_OP}: generator must be on the CPU, got {generator.device}")
        options = parse_options(
            _OP, "RGB", device, apply_exif_orientation, backend, max_pixels, max_scans, partial
        )
        self.batches = batches
        self._recipe = Recipe(
            _OP,
            on_real_device(_OP, options),
            parse_size(_OP, size),
            parse_normalization(_OP, mean, std, dtype),
            dtype,
            _default_threads() if threads is None else positive_size(_OP, "threads", threads),
            interpolation,
            memory_format,
        )
        self._crops = crops
        self._flip = _share("flip", flip, may_be_zero=True)
        self._center_fraction = _share("center_fraction", center_fraction, may_be_zero=False)
        self._scale = _interval("scale", scale)
        self._ratio = _interval("ratio", ratio)
        self._prefetch = checked_size(_OP, "prefetch", prefetch)
        self._masks = on_error == "mask"
        self._generator = generator

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        lanes = min(self._prefetch + 1, _MOST_LANES)  # One is for a batch that the loop waits for.
        with contextlib.closing(Workshop(self._recipe, lanes)) as workshop:
            start = self._start_with_function if callable(self._crops) else self._start
            for order, loaded in ahead(start(self._orders(), workshop), self._prefetch):
                yield self._deliver(order, loaded.result())

    def _orders(self) -> Iterator[_Order]:
        # A sampler seeds itself for the first batch, so the order is that of the source alone.
        batches = iter(self.batches)
        batch = next(batches, _END)
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self._generator)
        seeds = np.random.default_rng(int(seed))
        randomness = PrivateRandomness(int(seeds.integers(2**63)))
        for number in itertools.count():
            if batch is _END:
                return
            yield _Order(number, *_split(batch), seed=int(seeds.integers(2**63)))
            batch = randomness.call(next, batches, _END)

    def _start(
        self, orders: Iterator[_Order], workshop: Workshop
    ) -> Iterator[tuple[_Order, Future[Loaded]]]:
        def prepare(order: _Order) -> Loaded:
            opened = workshop.open(order.files)
            return workshop.load(opened, self._choose_crops(order, opened))

        return ((order, workshop.submit(prepare, order)) for order in orders)

    def _start_with_function(
        self, orders: Iterator[_Order], workshop: Workshop
    ) -> Iterator[tuple[_Order, Future[Loaded]]]:
        """The function needs the headers, which are read one more batch ahead."""
        opening = ((order, workshop.submit(workshop.open, order.files)) for order in orders)
        for order, opened in ahead(opening, min(self._prefetch, 1)):
            crops = PrivateRandomness(order.seed).call(self._choose_crops, order, opened.result())
            yield order, workshop.submit(workshop.load, opened.result(), crops)

    def _choose_crops(self, order: _Order, opened: Opened) -> Crops:
        random = np.random.default_rng(order.seed)
        flips = random.random(len(opened.sides)) < self._flip
        sides = np.maximum(opened.sides, 1)  # A bad file gets a crop too, which nothing reads.
        if callable(self._crops):
            boxes = _ask_for_boxes(self._crops, opened)
        elif self._crops == "random":
            boxes = _crops.random_resized(sides, self._scale, self._ratio, random)
        elif self._crops == "center":
            boxes = _crops.central(sides, self._recipe.size, self._center_fraction)
        else:
            boxes = _crops.whole(sides)
        return np.ascontiguousarray(np.column_stack([boxes, flips]), np.int64)

    def _deliver(self, order: _Order, loaded: Loaded) -> Any:
        op = f"{_OP}, batch {order.number}"
        loaded.report.publish(op)
        if not self._masks:
            loaded.report.raise_first_error(op)
        images = loaded.images_for_current_stream()
        if self._masks:
            return images, *(order.others or ()), loaded.report.valid()
        return images if order.others is None else (images, *order.others)


def _split(batch: Any) -> tuple[list[object], tuple[Any, ...] | None]:
    if isinstance(batch, list | tuple):
        if not batch or _is_file(batch[0]):
            return list(batch), None
        if isinstance(batch[0], list | tuple | Tensor | np.ndarray):
            return list(batch[0]), tuple(batch[1:])
    elif isinstance(batch, Tensor | np.ndarray) and batch.ndim > 0 and not _is_file(batch):
        return list(batch), None
    raise TypeError(
        f"{_OP}: a batch must be a list of files, or (files, *others), got {batch!r:.80}"
    )


def _is_file(source: object) -> bool:
    if isinstance(source, Tensor | np.ndarray):
        return source.ndim == 1 and source.itemsize == 1
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


def _ask_for_boxes(choose: Callable[[int, int], Box | None], opened: Opened) -> Boxes:
    boxes = _crops.whole(opened.sides)
    for index, sides in enumerate(opened.sides.tolist()):
        if all(sides):
            boxes[index] = parse_box(_OP, name_of(opened.files, index), choose(*sides), *sides)
    return boxes


def _default_threads() -> int:
    """torchrun leaves each process one thread, and expects others to load its data."""
    processes = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = len(os.sched_getaffinity(0)) // max(int(processes), 1) if processes.isdecimal() else 1
    return max(torch.get_num_threads(), share)


def _share(name: str, value: Any, *, may_be_zero: bool) -> float:
    if not isinstance(value := plain(value), numbers.Real):
        raise TypeError(f"{_OP}: {name} must be a number, got {value!r}")
    if isinstance(value, bool) and value:  # It could mean always, or half of the time.
        raise TypeError(f"{_OP}: {name} must be a number, such as 0.5, got True")
    if not 0 <= float(value) <= 1 or (value == 0 and not may_be_zero):
        least = "from 0" if may_be_zero else "above 0 and"
        raise ValueError(f"{_OP}: {name} must be {least} up to 1, got {value}")
    return float(value)


def _interval(name: str, ends: Any) -> tuple[float, float]:
    try:
        least, greatest = map(float, ends)
    except (TypeError, ValueError):
        raise TypeError(f"{_OP}: {name} must be two numbers, got {ends!r}") from None
    if not 0 < least <= greatest < math.inf:
        raise ValueError(f"{_OP}: {name} must be positive and in rising order, got {ends!r}")
    return least, greatest
