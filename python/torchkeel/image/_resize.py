"""From JPEG files to one batch for a model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy as np
import torch
from torch import Tensor

from torchkeel._library import never_traced

from . import _batch
from ._decode import decode_files
from ._inputs import Files, Source
from ._options import MAX_PIXELS, MAX_SCANS, Device, on_real_device, parse_options
from ._recipe import Box, Recipe, parse_box, parse_normalization, parse_size, plain, require_choice

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OP = "decode_resized"


class _Options(TypedDict, total=False):
    crops: Sequence[Box | None] | Tensor | Callable[[Tensor], Box] | None
    flips: Sequence[bool] | Tensor | None
    mean: float | Sequence[float] | Tensor | None
    std: float | Sequence[float] | Tensor | None
    dtype: torch.dtype
    device: Device
    apply_exif_orientation: bool
    backend: str
    max_pixels: int | None
    max_scans: int | None
    partial: bool


@overload
def decode_resized(
    files: Sequence[Source],
    size: int | Sequence[int],
    *,
    on_error: Literal["raise"] = "raise",
    **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def decode_resized(
    files: Sequence[Source],
    size: int | Sequence[int],
    *,
    on_error: Literal["mask"],
    **options: "Unpack[_Options]",
) -> tuple[Tensor, Tensor]: ...
@never_traced
def decode_resized(
    files: Sequence[Source],
    size: int | Sequence[int],
    *,
    crops: Sequence[Box | None] | Tensor | Callable[[Tensor], Box] | None = None,
    flips: Sequence[bool] | Tensor | None = None,
    mean: float | Sequence[float] | Tensor | None = None,
    std: float | Sequence[float] | Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Device = "cpu",
    apply_exif_orientation: bool = False,
    backend: str = "auto",
    on_error: Literal["raise", "mask"] = "raise",
    max_pixels: int | None = MAX_PIXELS,
    max_scans: int | None = MAX_SCANS,
    partial: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Decodes files to RGB, then crops, resizes, flips and normalises them into [N, 3, H, W].

    The filter is torchvision's antialiased bilinear one.

    Args:
        files: A list of bytes, paths or uint8 tensors.
        size: The height and width, or one number for a square.
        crops: For each file (top, left, height, width), or None for all of it. Or a function from
            a decoded [3, height, width] image to those four numbers.
        flips: For each file, whether to mirror it from left to right.
        mean, std: One number or three. A float batch holds (pixel / 255 - mean) / std.
        dtype: float32, bfloat16, float16, or uint8 for pixels from 0 to 255.
        on_error: "raise", or "mask" to return the batch and a bool [N] on the CPU that is false for
            each bad file. Its place in the batch is zero.

    The other arguments are `decode_jpeg`'s.
    """
    if not isinstance(files, list | tuple):
        raise TypeError(f"{_OP}: files must be a list or a tuple, got {type(files).__name__}")
    require_choice(_OP, "on_error", on_error, ("raise", "mask"))
    options = parse_options(
        _OP, "RGB", device, apply_exif_orientation, backend, max_pixels, max_scans, partial
    )
    recipe = Recipe(
        _OP,
        on_real_device(_OP, options),
        parse_size(_OP, size),
        parse_normalization(_OP, mean, std, dtype),
        dtype,
        torch.get_num_threads(),
    )
    mirrored = _flags("flips", _one_for_each("flips", flips, len(files)))
    boxes = [crops] * len(files) if callable(crops) else _one_for_each("crops", crops, len(files))
    fill = _from_whole_images if any(map(callable, boxes)) else _from_crops
    batch, valid = fill(recipe, files, boxes, mirrored, raises=on_error == "raise")
    return batch if on_error == "raise" else (batch, valid)


def _from_crops(
    recipe: Recipe, sources: Sequence[Source], boxes: Sequence[Any], flips: list[int], raises: bool
) -> tuple[Tensor, Tensor]:
    files = Files(_OP, sources)
    sides = _batch.measure(recipe, files)
    crops = _crops(boxes, flips, sides.tolist())
    batch = _batch.new_batch(recipe, files.count)
    report = _batch.decode_into(batch, recipe, files, sides, crops)
    report.publish(_OP)
    if raises:
        report.raise_first_error(_OP)
    return batch, report.valid()


def _from_whole_images(
    recipe: Recipe, sources: Sequence[Source], boxes: Sequence[Any], flips: list[int], raises: bool
) -> tuple[Tensor, Tensor]:
    """For crops that are a function of the pixels."""
    images = decode_files(_OP, sources, recipe.options, "raise" if raises else "none")
    boxes = [
        box(image) if callable(box) and image is not None else box
        for box, image in zip(boxes, images, strict=True)
    ]
    sides = [(0, 0) if image is None else image.shape[1:] for image in images]
    batch = _batch.new_batch(recipe, len(images))
    _batch.resize_or_clear(batch, recipe, images, _crops(boxes, flips, sides))
    return batch, torch.tensor([image is not None for image in images], device="cpu")


def _crops(boxes: Sequence[Any], flips: list[int], sides: Sequence[Sequence[int]]) -> _batch.Crops:
    """A bad file has sides of zero, and its box is not looked at."""
    rows = [
        (*parse_box(_OP, f"file {index}", box if height else None, height, width), flip)
        for index, (box, flip, (height, width)) in enumerate(zip(boxes, flips, sides, strict=True))
    ]
    return np.array(rows, np.int64).reshape(-1, 5)


def _one_for_each(name: str, values: object, count: int) -> Sequence[Any]:
    values = [None] * count if values is None else plain(values)
    if not isinstance(values, Sequence):
        raise TypeError(f"{_OP}: {name} must have an entry for each file, got {values!r}")
    if len(values) != count:
        raise ValueError(f"{_OP}: {name} must have {count} entries, like files, got {len(values)}")
    return values


def _flags(name: str, values: Sequence[Any]) -> list[int]:
    """A probability or a list would count as true."""
    flags = [0 if value is None else plain(value) for value in values]
    for index, flag in enumerate(flags):
        if flag not in (0, 1):
            raise ValueError(f"{_OP}: {name} must hold bools, got {flag!r} for file {index}")
    return list(map(int, flags))
