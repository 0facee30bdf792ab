"""Fills a batch with resized crops. Where the device has a kernel, no Python runs for an image."""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchkeel import _native

from . import _nvjpeg
from ._decode import decode_batch
from ._inputs import Files
from ._options import CPU
from ._outcomes import Report
from ._recipe import INTERPOLATIONS, Recipe

# A row for each file: its height and width, which are zero if its header is bad.
Sides = npt.NDArray[np.int64]
# A contiguous row for each file: top, left, height, width and flip.
Crops = npt.NDArray[np.int64]

# A GPU needs about seven bytes for each pixel that it decodes, so large files go a few at a time.
# Random crops of 256 of ImageNet's files usually fit.
_PIXELS_AT_ONCE = 40_000_000
# The rest of an image is only there as compressed data and an index of its blocks.
_PIXELS_OUTSIDE_FOR_ONE = 8


def measure(recipe: Recipe, files: Files) -> Sides:
    sides = np.empty((files.count, 2), np.int64)
    arguments = *files.arrays(), files.count, *recipe.options, recipe.threads, sides.ctypes.data
    _native.call(_native.ops._measure_jpegs, *arguments)
    return sides


def new_batch(recipe: Recipe, count: int) -> Tensor:
    """Not initialised."""
    shape, layout = (count, 3, *recipe.size), recipe.memory_format
    return torch.empty(shape, dtype=recipe.dtype, device=recipe.device, memory_format=layout)


def decode_into(batch: Tensor, recipe: Recipe, files: Files, sides: Sides, crops: Crops) -> Report:
    """A bad file's place becomes zero."""
    has_kernel = _has_kernel(recipe)
    decode = _decode_natively if has_kernel else _decode_then_resize
    pixels = sides.prod(axis=1)
    if has_kernel and recipe.options.backend != _nvjpeg.BACKEND:
        inside = crops[:, 2] * crops[:, 3]
        pixels = inside + (pixels - inside) // _PIXELS_OUTSIDE_FOR_ONE
    report = Report(files)
    for group in [slice(0, files.count)] if recipe.options.gpu == CPU else _groups(pixels):
        usual, notes = decode(batch[group], recipe, files.part(group), crops[group])
        report.add(usual, notes, group.start)
    return report


def resize_into(batch: Tensor, recipe: Recipe, images: Sequence[Tensor], crops: Crops) -> None:
    if _has_kernel(recipe):
        _native.call(_native.ops._resize_into, images, *_resizing(recipe, crops), batch)
    else:
        _resize_with_torch(batch, recipe, images, crops)


def resize_or_clear(
    batch: Tensor, recipe: Recipe, images: Sequence[Tensor | None], crops: Crops
) -> None:
    """The places of the missing images become zero."""
    missing = [index for index, image in enumerate(images) if image is None]
    crops = crops.copy()
    crops[missing] = 0, 0, 1, 1, 0
    stand_in = batch.new_zeros(3, 1, 1, dtype=torch.uint8)
    resize_into(batch, recipe, [stand_in if image is None else image for image in images], crops)
    for index in missing:
        batch[index].zero_()


def _groups(pixels: npt.NDArray[np.int64]) -> Iterator[slice]:
    ends = pixels.cumsum()
    start = 0
    while start < len(ends):
        room = _PIXELS_AT_ONCE + (ends[start - 1] if start else 0)
        stop = max(start + 1, int(ends.searchsorted(room, side="right")))
        yield slice(start, stop)
        start = stop


def _resizing(recipe: Recipe, crops: Crops) -> tuple[int, list[float], int, int]:
    """The arguments that both native operators have."""
    interpolation = INTERPOLATIONS.index(recipe.interpolation)
    return crops.ctypes.data, recipe.normalization, interpolation, recipe.threads


def _decode_natively(
    batch: Tensor, recipe: Recipe, files: Files, crops: Crops
) -> tuple[int, Tensor | None]:
    if recipe.options.backend == _nvjpeg.BACKEND:
        _nvjpeg.prefer_packaged_library()
    arguments = *files.arrays(), files.count, *recipe.options, *_resizing(recipe, crops), batch
    usual, notes = _native.call(_native.ops._decode_resized_into, *arguments)
    return usual, notes


def _decode_then_resize(
    batch: Tensor, recipe: Recipe, files: Files, crops: Crops
) -> tuple[int, Tensor | None]:
    images, usual, notes = decode_batch(recipe.op, files, recipe.options)
    resize_or_clear(batch, recipe, images, crops)
    return usual, notes


def _has_kernel(recipe: Recipe) -> bool:
    if recipe.options.gpu == CPU:
        return True
    is_nvidia = _native.build_info().with_cuda and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(recipe.device) >= (8, 0)


def _resize_with_torch(
    batch: Tensor, recipe: Recipe, images: Sequence[Tensor], crops: Crops
) -> None:
    factors = torch.tensor(recipe.normalization, dtype=torch.float32, device=batch.device)
    scale, shift = factors.view(2, 3, 1, 1)
    resized = []
    for image, (top, left, height, width, flip) in zip(images, crops.tolist(), strict=True):
        crop = image[None, :, top : top + height, left : left + width].float()
        pixels = torch.nn.functional.interpolate(
            crop, recipe.size, mode=recipe.interpolation, antialias=True
        )
        resized.append(pixels.flip(-1) if flip else pixels)
    if resized:
        values = torch.cat(resized).clamp_(0, 255).mul_(scale).add_(shift)
        batch.copy_(values if batch.is_floating_point() else values.round_())
