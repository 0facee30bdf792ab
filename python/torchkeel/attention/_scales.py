"""The scales of float8 keys and values."""

import math
import numbers

import torch
from torch import Tensor

from ._checks import on_another_device

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
Scale = float | Tensor | None


def checked_scales(
    op: str, key: Tensor, key_scale: Scale, value_scale: Scale
) -> tuple[Tensor | None, Tensor | None]:
    """Each as a tensor, whose shape and dtype the operator checks, or None for a scale of 1."""
    return _checked(op, "key_scale", key_scale, key), _checked(op, "value_scale", value_scale, key)


def _checked(op: str, name: str, scale: Scale, key: Tensor) -> Tensor | None:
    if scale is None:
        return None
    if key.dtype not in FLOAT8:
        raise ValueError(f"{op}: {name} belongs to float8 keys and values, got {key.dtype}")
    if isinstance(scale, Tensor):
        if scale.device != key.device:
            raise on_another_device(op, name, scale, key.device)
        if scale.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{op}: there are no gradients, but {name} requires grad")
        return scale
    if not isinstance(scale, (int, float, numbers.Real)):
        raise TypeError(f"{op}: {name} must be a number or a tensor, got {type(scale).__name__}")
    if not 0 < scale < math.inf:
        raise ValueError(f"{op}: {name} must be positive and finite, got {scale}")
    return key.new_full((), float(scale), dtype=torch.float32)
