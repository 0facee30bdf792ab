"""The checks of arguments that the families share. `op` is what the user called.

The `wrong_*` functions only make the error, so that a small call pays for no more than its test.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

LARGEST_INT = 2**63 - 1


def require_tensor(op: str, name: str, argument: object) -> None:
    if not isinstance(argument, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(argument).__name__}")
    # Dynamo takes no sparse tensor, and forbids reading `layout` in a backward pass.
    if argument.is_nested or not (is_dynamo_compiling() or argument.layout is torch.strided):
        raise TypeError(f"{op}: {name} must be a dense tensor, not sparse or nested")


def require_tensors(op: str, names: tuple[str, ...], *arguments: object) -> None:
    for name, argument in zip(names, arguments, strict=False):
        require_tensor(op, name, argument)


def require_rank(op: str, name: str, tensor: Tensor, ranks: tuple[int, ...]) -> None:
    if tensor.dim() not in ranks:
        raise wrong_rank(op, name, tensor, ranks)


def wrong_rank(op: str, name: str, tensor: Tensor, ranks: tuple[int, ...]) -> ValueError:
    wanted, shape = _one_of([str(rank) for rank in ranks]), list(tensor.shape)
    return ValueError(f"{op}: {name} must have {wanted} dimensions, got shape {shape}")


def wrong_dtype(op: str, name: str, dtype: object, dtypes: Sequence[torch.dtype]) -> ValueError:
    wanted = _one_of([str(known).removeprefix("torch.") for known in dtypes])
    return ValueError(f"{op}: {name} must be {wanted}, got {dtype!r}")


def checked_size(op: str, name: str, size: Any, *, positive: bool = False) -> int:
    """`size` as Python's own int, unless it is symbolic."""
    if not isinstance(size, (int, torch.SymInt)):
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{op}: {name} must be an int, got {size!r}")
        size = int(size)
    if positive and size < 1:
        raise ValueError(f"{op}: {name} must be positive, got {size}")
    if size < 0:
        raise ValueError(f"{op}: {name} must not be negative, got {size}")
    # On a symbolic size this would be a guard, which torch.export refuses for an unbounded Dim.
    if not torch.compiler.is_compiling() and size > LARGEST_INT:
        raise ValueError(f"{op}: {name} must be less than 2**63, got {size}")
    result: int = size
    return result


def positive_size(op: str, name: str, size: Any) -> int:
    return checked_size(op, name, size, positive=True)


def checked_pair(op: str, name: str, sizes: Any, *, positive: bool = False) -> tuple[int, int]:
    if not isinstance(sizes, (tuple, list)) or len(sizes) != 2:
        raise TypeError(f"{op}: {name} must be two ints, got {sizes!r}")
    first, second = [checked_size(op, name, size, positive=positive) for size in sizes]
    return first, second


def _one_of(words: list[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
