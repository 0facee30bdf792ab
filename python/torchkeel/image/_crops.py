"""Chooses a whole batch's crops at once. Each result has a row of top, left, height and width."""

import numpy as np
import numpy.typing as npt

from ._batch import Sides

Boxes = npt.NDArray[np.int64]

_ATTEMPTS = 10  # torchvision's.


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
    shape = len(sides), _ATTEMPTS
    areas = sides.prod(axis=1, keepdims=True) * random.uniform(*scale, shape)
    ratios = np.exp(random.uniform(np.log(ratio[0]), np.log(ratio[1]), shape))
    attempts = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)))
    fits = ((attempts > 0) & (attempts <= sides[:, None])).all(axis=-1)
    extents = attempts[np.arange(len(sides)), fits.argmax(axis=1)]
    corners = np.floor(random.random(sides.shape) * (sides - extents + 1))

    # Failing all attempts, the largest central box whose proportions are allowed.
    heights, widths = sides.T
    largest = np.rint(np.stack([widths / ratio[0], heights * ratio[1]], axis=-1)).clip(1, sides)
    fallback = np.hstack([(sides - largest) // 2, largest])
    found = fits.any(axis=1, keepdims=True)
    return np.where(found, np.hstack([corners, extents]), fallback).astype(np.int64)
