"""Chooses a whole batch's crops at once. Each result has a row of top, left, height and width."""

import numpy as np
import numpy.typing as npt

from torchkeel import _native

from ._batch import Sides

Boxes = npt.NDArray[np.int64]


def whole(sides: Sides) -> Boxes:
    return np.hstack([np.zeros_like(sides), sides])


def central(sides: Sides, size: tuple[int, int], fraction: float) -> Boxes:
    """`fraction` of the sides of the largest box that has the proportions of `size`."""
    zoom = fraction * (sides / size).min(axis=1, keepdims=True)
    extents = np.rint(zoom * size).clip(1).astype(np.int64)
    return np.hstack([np.rint((sides - extents) / 2).astype(np.int64), extents])


def random_resized(
    sides: Sides,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    random: np.random.Generator,
) -> Boxes:
    """Distributed as `RandomResizedCrop`'s. No file's size changes the numbers of another."""
    count = len(sides)
    images = np.empty((count, 3), np.int64)
    images[:, :2], images[:, 2] = sides, random.bit_generator.random_raw(count).view(np.int64)
    boxes = np.empty((count, 4), np.int64)
    arguments = images.ctypes.data, count, *scale, *ratio, boxes.ctypes.data
    _native.call(_native.ops._choose_random_crops, *arguments)
    return boxes
