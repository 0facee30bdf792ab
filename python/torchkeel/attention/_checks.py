"""Checks of the arguments that `flex_attention`, `decode` and `varlen_attn` all take."""

import numbers
from typing import Any

import torch
from torch import Tensor


def require_mods(op: str, score_mod: object, mask_mod: object) -> None:
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"{op}: score_mod must be a function, got {type(score_mod).__name__}")
    if mask_mod is not None and not callable(mask_mod):
        raise TypeError(f"{op}: mask_mod must be a function, got {type(mask_mod).__name__}")


def checked_scale(op: str, scale: Any, head_dim: int) -> Any:
    """`scale` or its default, as a number that an operator takes."""
    if scale is None:
        return max(head_dim, 1) ** -0.5
    if isinstance(scale, (float, int, torch.SymFloat)):
        return scale
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{op}: scale must be a number, got {type(scale).__name__}")
    return float(scale)


def on_another_device(op: str, name: str, tensor: Tensor, device: torch.device) -> ValueError:
    return ValueError(f"{op}: {name} must be on the query's device, {device}, got {tensor.device}")
