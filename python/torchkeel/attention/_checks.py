"""Checks of the arguments that several of attention's functions take."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._library import needs_grad


def name_fault(check: Callable[..., object], *arguments: Any) -> None:
    """After a plain call has failed, raises what `check` finds, which is in the caller's terms.

    Such a call leaves its checks to C++, since they would take Python longer than the launch.
    """
    try:
        check(*arguments)
    except Exception as error:
        raise error from None


def require_mods(op: str, score_mod: object, mask_mod: object) -> None:
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"{op}: score_mod must be a function, got {type(score_mod).__name__}")
    if mask_mod is not None and not callable(mask_mod):
        raise TypeError(f"{op}: mask_mod must be a function, got {type(mask_mod).__name__}")


def require_callable(op: str, *mask_mods: object) -> None:
    for mask_mod in mask_mods:
        if not callable(mask_mod):
            raise TypeError(f"{op}: a mask must be a function, got {type(mask_mod).__name__}")


def block_size_pair(
    op: str, size: int | tuple[int, int], name: str = "BLOCK_SIZE"
) -> tuple[int, int]:
    if type(size) is int and size > 0:
        return size, size
    pair = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2 or not all(isinstance(x, (int, numbers.Integral)) and x > 0 for x in pair):
        raise ValueError(f"{op}: {name} must be a positive int or two, got {size!r}")
    return int(pair[0]), int(pair[1])


def checked_scale(op: str, scale: Any, head_dim: int) -> Any:
    """`scale` or its default, as a number that an operator takes."""
    if scale is None:
        return max(head_dim, 1) ** -0.5
    if isinstance(scale, (float, int, torch.SymFloat)):
        return scale
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{op}: scale must be a number, got {type(scale).__name__}")
    return float(scale)


def require_probability(op: str, dropout_p: float) -> None:
    if not isinstance(dropout_p, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{op}: dropout_p must be a number, got {type(dropout_p).__name__}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{op}: dropout_p must be in [0, 1], got {dropout_p}")


def refuse_gradients(refusal: str, *operands: Tensor, captures: Sequence[Tensor] = ()) -> None:
    """For a call that has no backward pass. `operands` are the query, the key and the value."""
    if not needs_grad(*operands, *captures):
        return
    names = ("query", "key", "value")[: len(operands)] + ("a captured tensor",) * len(captures)
    for name, tensor in zip(names, (*operands, *captures), strict=True):
        if tensor.requires_grad:
            raise unwanted_gradient(refusal, name)


def unwanted_gradient(refusal: str, name: str) -> Exception:
    return NotImplementedError(
        f"{refusal}, but {name} requires grad. Call it under torch.no_grad()"
    )


def unequal_heads(op: str, heads: int, key_heads: int) -> ValueError:
    return ValueError(
        f"{op}: query heads ({heads}) must equal key heads ({key_heads}), unless enable_gqa=True"
    )


def on_another_device(op: str, name: str, tensor: Tensor, device: torch.device) -> ValueError:
    return ValueError(f"{op}: {name} must be on the query's device, {device}, got {tensor.device}")
