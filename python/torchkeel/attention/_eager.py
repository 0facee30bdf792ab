"""Traces modifications and calls an operator with the result, outside torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._autograd import attend_traced
from ._operators import classify
from ._tracer import trace

# By name, because Dynamo's graph can hold a string but not a function.
OPERATORS: dict[str, Callable[..., Any]] = {"attend": attend_traced, "classify_blocks": classify}


def call_eagerly(
    name: str, mods: Sequence[Any], device: torch.device, arguments: tuple[Any, ...], caller: str
) -> Any:
    try:
        return OPERATORS[name](*trace(mods, device), *arguments)
    except Exception as error:
        rename(error, caller)
        raise


def rename(error: Exception, caller: str) -> None:
    """The tracer and the kernels say `flex_attention`, whichever function the user called."""
    prefix = "flex_attention:"
    if len(error.args) == 1 and str(error).startswith(prefix):
        error.args = (f"{caller}:{str(error).removeprefix(prefix)}",)
