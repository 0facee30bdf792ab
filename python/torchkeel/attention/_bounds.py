"""Checks indices that go on to torch's own operators, which would assert on a GPU."""

from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._library import define, needs_dispatch

_CHECK = _native.kernel("_check_bounds")


def within_bounds(what: str, values: Tensor, least: int, greatest: int) -> Tensor:
    """`values` as int64. One outside the bounds is a fault, and is moved to the nearest bound.

    `what` is one of the names in bindings/torch/bounds.cpp. Nothing waits for a GPU. A compiler
    keeps the check only if the result is used.
    """
    run: Any = _operator if needs_dispatch(None, values) else _run
    checked: Tensor = run(what, values.long(), least, greatest)
    return checked


def _run(what: str, values: Tensor, least: int, greatest: int) -> Tensor:
    values = values.contiguous()
    if values.is_cpu or (values.is_cuda and not torch.version.hip):
        _native.call(_CHECK, what, values, least, greatest)
    return values.clamp(least, greatest)


_operator = define(
    "within_bounds",
    "(str what, Tensor values, SymInt least, SymInt greatest) -> Tensor",
    lambda what, values, least, greatest: values.new_empty(values.shape),
    _run,
    torch.Tag.flexible_layout,
)
