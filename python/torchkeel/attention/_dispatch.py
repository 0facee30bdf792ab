"""Traces modifications and calls an operator with the result, eagerly or under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

from ._autograd import attend
from ._operators import classify
from ._tracer import Mods, trace

# By name, because Dynamo's graph can hold a string but not a function.
OPERATORS: dict[str, Callable[..., Any]] = {"attend": attend, "classify_blocks": classify}


def call_traced(
    name: str,
    mods: Mods,
    device: torch.device,
    arguments: tuple[Any, ...],
    caller: str = "flex_attention",
) -> Any:
    """`OPERATORS[name](program, captures, *arguments)`, for the public function `caller`."""
    if torch.compiler.is_dynamo_compiling():
        from . import _dynamo  # Importing Dynamo takes seconds, so eager users never do.

        return _dynamo.call_traced(name, mods, device, arguments, caller)
    try:
        return OPERATORS[name](*trace(mods, device), *arguments)
    except Exception as error:
        _rename(error, caller)
        raise


def _rename(error: Exception, caller: str) -> None:
    """The tracer and the kernels say `flex_attention`, whichever function the user called."""
    prefix = "flex_attention:"
    if len(error.args) == 1 and str(error).startswith(prefix):
        error.args = (f"{caller}:{str(error).removeprefix(prefix)}",)
