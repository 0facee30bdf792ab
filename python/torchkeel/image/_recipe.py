"""Checks the arguments that say what a batch of resized images is to be."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchkeel._arguments import wrong_dtype
from torchkeel._library import WIDE_FLOATS

from ._options import CPU, Options

INTERPOLATIONS = ("bilinear", "bicubic")  # As in include/keel/resize.h.

_DTYPES = (torch.uint8, *WIDE_FLOATS)
_MAX_SIDE = 16384  # Matches src/jpeg/resizing/axis.h.

Box = Sequence[int]  # Top, left, height and width.
PerChannel = float | Sequence[float] | torch.Tensor | None


class Recipe(NamedTuple):
    op: str
    options: Options
    size: tuple[int, int]
    normalization: list[float]  # Each channel's scale, and then each one's shift.
    dtype: torch.dtype
    threads: int
    interpolation: str = "bilinear"
    memory_format: torch.memory_format = torch.contiguous_format

    @property
    def device(self) -> torch.device:
        gpu = self.options.gpu
        return torch.device("cpu") if gpu == CPU else torch.device("cuda", gpu)


def plain(value: Any) -> Any:
    """Tensors and arrays become numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def parse_size(op: str, size: int | Sequence[int]) -> tuple[int, int]:
    size = plain(size)
    sides = _integers(op, "size", size if isinstance(size, Sequence) else (size, size))
    if len(sides) != 2 or not all(1 <= side <= _MAX_SIDE for side in sides):
        raise ValueError(
            f"{op}: size must be a number or (height, width), from 1 to {_MAX_SIDE}, got {size!r}"
        )
    return sides[0], sides[1]


def parse_normalization(op: str, mean: object, std: object, dtype: torch.dtype) -> list[float]:
    if dtype not in _DTYPES:
        raise wrong_dtype(op, "dtype", dtype, _DTYPES)
    if dtype == torch.uint8:
        if mean is not None or std is not None:
            raise ValueError(f"{op}: mean and std need a floating-point dtype, got {dtype}")
        return [1.0] * 3 + [0.0] * 3
    means = _per_channel(op, "mean", 0 if mean is None else mean)
    deviations = _per_channel(op, "std", 1 if std is None else std)
    if 0 in deviations:
        raise ValueError(f"{op}: std must not be zero, got {std!r}")
    shifts = [-m / deviation for m, deviation in zip(means, deviations, strict=True)]
    return [1 / (255 * deviation) for deviation in deviations] + shifts


def parse_box(op: str, file: str, box: Any, rows: int, columns: int) -> Box:
    """The crop of an image with that many rows and columns. None stands for all of it."""
    if box is None:
        return 0, 0, rows, columns
    numbers = _integers(op, f"the crop of {file}", plain(box))
    if len(numbers) == 4:
        top, left, height, width = numbers
        if 0 <= top < top + height <= rows and 0 <= left < left + width <= columns:
            return numbers
    raise ValueError(
        f"{op}: the crop of {file} must be a (top, left, height, width) that is not empty "
        f"and lies within its height of {rows} and width of {columns}, got {tuple(numbers)}"
    )


def require_choice(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{op}: {name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def _integers(op: str, name: str, values: Any) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{op}: {name} must hold integers, got {values!r}") from None


def _per_channel(op: str, name: str, value: object) -> list[float]:
    try:
        numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{op}: {name} must be one number or three, got {value!r}") from None
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{op}: {name} must be one finite number or three, got {value!r}")
    return numbers * (3 // len(numbers))
