"""Chooses the way from modifications to an operator: directly, eagerly or under torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchkeel._library import needs_dispatch

from ._autograd import attend_directly, attend_traced
from ._eager import call_eagerly, rename
from ._tracer import Mods, trace


def attend(
    caller: str, mods: Sequence[Any], inputs: tuple[Any, ...], count: int = 1
) -> Sequence[Tensor]:
    """At least `count` of the output, the LSE and the greatest scores, with their gradients.

    `mods` are `Mods`, and `inputs` are `Inputs` or its first fields. Plain tuples are quicker to
    make. Errors name the public function `caller`.
    """
    if not needs_dispatch(None, *inputs[:3]):
        return attend_plain(caller, mods, inputs, count)
    results: Sequence[Tensor] = call_traced(
        "attend", Mods(*mods), inputs[0].device, (count, *inputs), caller
    )
    return results


def attend_plain(
    caller: str, mods: Sequence[Any], inputs: tuple[Any, ...], count: int
) -> Sequence[Tensor]:
    """The same, for a query, a key and a value that need no dispatch."""
    try:
        program, captures = trace(mods, inputs[0].device)
        if captures and needs_dispatch(None, *captures):
            return attend_traced(program, captures, count, *inputs)
        return attend_directly(program, captures, inputs, count)
    except Exception as error:
        rename(error, caller)
        raise


def call_traced(
    name: str,
    mods: Mods,
    device: torch.device,
    arguments: tuple[Any, ...],
    caller: str = "flex_attention",
) -> Any:
    """`OPERATORS[name](program, captures, *arguments)`, for the public function `caller`."""
    if is_dynamo_compiling():
        from . import _dynamo  # Importing Dynamo takes seconds, so eager users never do.

        return _dynamo.call_traced(name, mods, device, arguments, caller)
    return call_eagerly(name, mods, device, arguments, caller)
