"""Traces modifications and calls an operator with the result, eagerly or under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

from ._autograd import attend
from ._operators import classify_blocks
from ._tracer import Mods, trace

# By name, because Dynamo's graph can hold a string but not a function.
OPERATORS: dict[str, Callable[..., Any]] = {"attend": attend, "classify_blocks": classify_blocks}


def rename(error: Exception, function: str) -> None:
    """Makes an error of `flex_attention` name the `function` that the user called."""
    prefix = "flex_attention:"
    if len(error.args) == 1 and str(error).startswith(prefix):
        error.args = (f"{function}:{str(error).removeprefix(prefix)}",)


def call_traced(name: str, mods: Mods, device: torch.device, arguments: tuple[Any, ...]) -> Any:
    """`OPERATORS[name](program, captures, *arguments)`."""
    if torch.compiler.is_dynamo_compiling():
        from . import _dynamo  # Importing Dynamo takes seconds, so eager users never do.

        return _dynamo.call_traced(name, mods, device, arguments)
    return OPERATORS[name](*trace(mods, device), *arguments)
