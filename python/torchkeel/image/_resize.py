"""From JPEG files to one batch for a model."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._arguments import wrong_dtype
from torchkeel._library import WIDE_FLOATS, never_traced

from ._decode import decode_files
from ._inputs import Source
from ._options import MAX_PIXELS, MAX_SCANS, Device, parse_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OP = "decode_resized"
_DTYPES = (torch.uint8, *WIDE_FLOATS)
_MAX_SIDE = 16384  # Matches src/jpeg/resizing/axis.h.

Box = Sequence[int]  # Top, left, height and width.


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
    if on_error not in ("raise", "mask"):
        raise ValueError(f"{_OP}: on_error must be 'raise' or 'mask', got {on_error!r}")
    shape = (len(files), 3, *_sides(size))
    normalization = _normalization(mean, std, dtype)
    mirrored = _flags("flips", _one_for_each("flips", flips, len(files)))
    boxes = [crops] * len(files) if callable(crops) else _one_for_each("crops", crops, len(files))

    options = parse_options(
        _OP, "RGB", device, apply_exif_orientation, backend, max_pixels, max_scans, partial
    )
    decoded = decode_files(_OP, files, options, "none" if on_error == "mask" else "raise")
    batch = torch.empty(shape, dtype=dtype, device=device)
    images, regions = [], []
    for index, (image, box, flip) in enumerate(zip(decoded, boxes, mirrored, strict=True)):
        if image is None:
            image, box = batch.new_zeros(3, 1, 1, dtype=torch.uint8), None
        images.append(image)
        regions += [*_box(index, box, image), flip]
    if _has_kernel(batch.device):
        _native.call(_native.ops._resize_into, images, regions, normalization, batch)
    else:
        _resize_with_torch(images, regions, normalization, batch)
    if on_error == "raise":
        return batch
    for index in (index for index, image in enumerate(decoded) if image is None):
        batch[index].zero_()
    sound = [image is not None for image in decoded]
    return batch, torch.tensor(sound, dtype=torch.bool, device="cpu")


def _plain(value: Any) -> Any:
    """Tensors and arrays become numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _integers(name: str, values: Any) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{_OP}: {name} must hold integers, got {values!r}") from None


def _sides(size: int | Sequence[int]) -> list[int]:
    size = _plain(size)
    sides = _integers("size", size if isinstance(size, Sequence) else (size, size))
    if len(sides) != 2 or not all(1 <= side <= _MAX_SIDE for side in sides):
        raise ValueError(
            f"{_OP}: size must be a number or (height, width), from 1 to {_MAX_SIDE}, got {size!r}"
        )
    return sides


def _normalization(mean: object, std: object, dtype: torch.dtype) -> list[float]:
    """Each channel's scale, and then each one's shift."""
    if dtype not in _DTYPES:
        raise wrong_dtype(_OP, "dtype", dtype, _DTYPES)
    if dtype == torch.uint8:
        if mean is not None or std is not None:
            raise ValueError(f"{_OP}: mean and std need a floating-point dtype, got {dtype}")
        return [1.0] * 3 + [0.0] * 3
    means = _per_channel("mean", 0 if mean is None else mean)
    deviations = _per_channel("std", 1 if std is None else std)
    if 0 in deviations:
        raise ValueError(f"{_OP}: std must not be zero, got {std!r}")
    shifts = [-m / deviation for m, deviation in zip(means, deviations, strict=True)]
    return [1 / (255 * deviation) for deviation in deviations] + shifts


def _per_channel(name: str, value: object) -> list[float]:
    try:
        numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{_OP}: {name} must be one number or three, got {value!r}") from None
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{_OP}: {name} must be one finite number or three, got {value!r}")
    return numbers * (3 // len(numbers))


def _one_for_each(name: str, values: object, count: int) -> Sequence[Any]:
    values = [None] * count if values is None else _plain(values)
    if not isinstance(values, Sequence):
        raise TypeError(f"{_OP}: {name} must have an entry for each file, got {values!r}")
    if len(values) != count:
        raise ValueError(f"{_OP}: {name} must have {count} entries, like files, got {len(values)}")
    return values


def _flags(name: str, values: Sequence[Any]) -> list[int]:
    """A probability or a list would count as true."""
    flags = [0 if value is None else _plain(value) for value in values]
    for index, flag in enumerate(flags):
        if flag not in (0, 1):
            raise ValueError(f"{_OP}: {name} must hold bools, got {flag!r} for file {index}")
    return list(map(int, flags))


def _box(index: int, box: Any, image: Tensor) -> Box:
    _, rows, columns = image.shape
    box = box(image) if callable(box) else box
    if box is None:
        return 0, 0, rows, columns
    numbers = _integers(f"the crop of file {index}", _plain(box))
    if len(numbers) == 4:
        top, left, height, width = numbers
        if 0 <= top < top + height <= rows and 0 <= left < left + width <= columns:
            return numbers
    raise ValueError(
        f"{_OP}: the crop of file {index} must be a (top, left, height, width) that is not empty "
        f"and lies within its height of {rows} and width of {columns}, got {tuple(numbers)}"
    )


def _has_kernel(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    is_nvidia = _native.build_info().with_cuda and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _resize_with_torch(
    images: list[Tensor], regions: list[int], normalization: list[float], batch: Tensor
) -> None:
    factors = torch.tensor(normalization, dtype=torch.float32, device=batch.device)
    scale, shift = factors.view(2, 3, 1, 1)
    for index, image in enumerate(images):
        top, left, height, width, flip = regions[5 * index : 5 * index + 5]
        crop = image[None, :, top : top + height, left : left + width].float()
        resized = torch.nn.functional.interpolate(
            crop, batch.shape[2:], mode="bilinear", antialias=True
        )[0]
        values = torch.addcmul(shift, resized.flip(-1) if flip else resized, scale)
        batch[index] = values if batch.is_floating_point() else values.round()
