"""Runs a `score_mod` and masks on stand-ins, to get a program and the tensors that it reads.

A trace is repeated unless memo.py can prove that it would be the same. C++ caches by the text.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import memo
from .arrays import Array, elements
from .errors import TraceError, UnlocatedError, located
from .families import generalised
from .fingerprint import register_constant_module, register_pure, register_wrapper
from .nodes import Graph, Node
from .program import Expr, Program
from .promotion import cast
from .proxy import Traced, lower

__all__ = [
    "MaskMod",
    "Mods",
    "ScoreMod",
    "TraceError",
    "Traced",
    "finish",
    "inside",
    "leaves",
    "register_constant_module",
    "register_wrapper",
    "trace",
]

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_TRUE = Node("const", "bool", value=1)


class Mods(NamedTuple):
    score: ScoreMod | None = None
    mask: MaskMod | None = None  # A block mask overrides it, except in partial blocks.
    extra_mask: MaskMod | None = None  # Holds in every block.


def trace(mods: Sequence[Any], device: torch.device) -> tuple[str, list[Tensor]]:
    score_mod, mask_mod, extra_mask_mod = mods
    if score_mod is None and mask_mod is None and extra_mask_mod is None:
        return "", []
    text, captures, fingerprint = memo.recall(mods, device)
    if text is not None:
        return text, captures
    graph, captures = _run(mods, program := Program(device))
    if torch.compiler.is_compiling():  # An exported program keeps the numbers that it was made for.
        return graph.text(), captures
    text, numbers = generalised(mods, graph, len(captures))
    if fingerprint is not None:
        memo.remember(mods, fingerprint, program, text, captures, numbers)
    return text, captures if numbers is None else captures + numbers(device)


def _run(mods: Sequence[Any], program: Program) -> tuple[Graph, list[Tensor]]:
    score_mod, mask_mod, extra_mask_mod = mods
    score, b, h, q, k = program.leaves()
    # Each function gets its own stand-ins, which it may change in place.
    stand_in: Any = Traced
    modified = stand_in(score)
    keep: Tensor | bool = True
    extra_keep: Tensor | bool = True
    try:
        with program.effects:
            if score_mod is not None:
                modified = score_mod(modified, stand_in(b), stand_in(h), stand_in(q), stand_in(k))
            if mask_mod is not None:
                keep = mask_mod(stand_in(b), stand_in(h), stand_in(q), stand_in(k))
            if extra_mask_mod is not None:
                extra_keep = extra_mask_mod(stand_in(b), stand_in(h), stand_in(q), stand_in(k))
    except UnlocatedError as error:
        raise TraceError(located(str(error), error.__traceback__)) from None
    except TypeError:
        _require_parameters(score_mod, "score_mod", "score, b, h, q, k")
        _require_parameters(mask_mod, "mask_mod", "b, h, q, k")
        _require_parameters(extra_mask_mod, "mask_mod", "b, h, q, k")
        raise
    return finish(program, modified, keep, extra_keep)


def _require_parameters(mod: Callable[..., Any] | None, name: str, parameters: str) -> None:
    function = mod.forward if isinstance(mod, torch.nn.Module) else mod
    if function is None or inspect.isbuiltin(function):
        return
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(*parameters.split())
    except TypeError:
        message = f"flex_attention: {name} must take ({parameters}), got a function of {signature}"
        raise TraceError(message) from None


@register_pure
def inside(index: Tensor, size: int) -> Tensor:
    """`index`. In a trace it is an `IndexError` outside `[-size, size)`, as a load's would be."""
    traced: Any = index
    if type(traced) is Traced:
        traced = Traced(traced.value.binary("inside", lower(traced.value.program, size)))  # type: ignore[union-attr]
    return traced  # type: ignore[no-any-return]


def leaves(device: torch.device) -> list[Traced]:
    """Starts a program, and returns its (score, b, h, q, k)."""
    return [*map(Traced, Program(device).leaves())]


def finish(program: Program, score: Any, mask: Any, extra_mask: Any) -> tuple[Graph, list[Tensor]]:
    """The graph and the captures, given what each of the `Mods` returned, or True for no mask."""
    modified = cast(_result(program, score, "score_mod"), torch.float32)
    if extra_mask is not True:
        modified = _mask_result(program, extra_mask).select(modified, -math.inf)
    keep = program.emit(_TRUE) if mask is True else _mask_result(program, mask)
    program.effects.require_unchanged()
    captures = []
    for number, tensor in enumerate(program.captures):
        captures.append(_prepared(program, number, tensor, modified))
    return Graph(program.nodes, modified.node, keep.node), captures


def _result(program: Program, result: Any, name: str) -> Expr:
    value = result.value if type(result) is Traced else None
    if type(value) is Expr and value.program is program:
        return value
    value = lower(program, result)
    if isinstance(value, bool | int | float):
        return program.constant(value, "bool" if isinstance(value, bool) else "float")
    if isinstance(value, Array):
        if math.prod(value.shape) != 1:
            raise TraceError(
                f"flex_attention: {name} must return one value, got shape {value.shape}. "
                "Give every dimension of a captured tensor an index"
            )
        return elements(value)[0]
    if not isinstance(value, Expr):
        raise TraceError(f"flex_attention: {name} must return a tensor, got {result!r}")
    return value


def _mask_result(program: Program, result: Any) -> Expr:
    keep = _result(program, result, "mask_mod")
    if keep.kind != "bool":
        got = getattr(result, "dtype", result)
        raise TraceError(f"flex_attention: mask_mod must return a bool, got {got}")
    return keep


def _prepared(program: Program, number: int, tensor: Tensor, score: Expr) -> Tensor:
    if tensor.requires_grad:
        if not program.grad_enabled or number not in program.gradient_sources(score):
            tensor = tensor.detach()
        elif number in program.used_without_grad:
            raise TraceError(
                f"flex_attention: a captured tensor of shape {tuple(tensor.shape)} that requires "
                "grad cannot pass through an autograd.Function or torch.no_grad(). Use .detach()"
            )
    if tensor.device == program.device:
        return tensor
    if tensor.dim() == 0 and tensor.is_cpu:
        # Unlike a copy, a fill neither synchronises nor breaks a CUDA graph's capture.
        return torch.empty_like(tensor, device=program.device).fill_(tensor)
    raise ValueError(
        f"flex_attention: a captured tensor must be on {program.device}, like the call, "
        f"got one of shape {tuple(tensor.shape)} on {tensor.device}"
    )
