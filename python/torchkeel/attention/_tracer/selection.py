"""Choosing between values, clamping, copies and constants."""

import operator
from collections.abc import Callable

import torch

from .arithmetic import isnan, isneginf, isposinf, logical_not, maximum, minimum
from .program import Expr, Operand
from .promotion import cast, constant_like, floating_type, result_type, unify
from .registry import Operation, operation

# Where clamp, fmin or fmax has a tie, older versions of torch give the first operand the whole
# gradient. Newer ones share it between two tensors, and give none against a number.
_SHARES_TIES = torch.__version__ >= "2.14"


def _choose(condition: Expr, then: Operand, otherwise: Operand, dtype: torch.dtype) -> Expr:
    if not isinstance(condition, Expr) or condition.kind != "bool":
        got = condition.dtype if isinstance(condition, Expr) else type(condition).__name__
        raise TypeError(f"the condition must be a bool tensor, got {got}")
    branches = constant_like(condition, then, dtype), constant_like(condition, otherwise, dtype)
    return condition.select(*branches).labelled(dtype)


@operation("where")
def where(condition: Expr, input: Operand, other: Operand) -> Expr:
    return _choose(condition, input, other, result_type(input, other))


@operation("masked_fill")
def masked_fill(input: Expr, mask: Expr, value: Operand) -> Expr:
    return _choose(mask, value, input, input.dtype)


def _ignoring_nan(extremum: Operation, loses: Callable[[Expr, Expr], Expr]) -> Operation:
    def apply(input: Operand, other: Operand) -> Expr:
        dtype, (a, b) = unify(input, other)
        if not a.is_real:
            return extremum(input, other)
        winner = extremum(a, b) if _SHARES_TIES else loses(a, b).select(b, a)
        return _choose(isnan(b), a, isnan(a).select(b, winner), dtype)

    return apply


operation("fmin")(_ignoring_nan(minimum, operator.gt))
operation("fmax")(_ignoring_nan(maximum, operator.lt))


@operation("clamp", "clip")
def clamp(input: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise TypeError("it needs a min or a max")
    dtype, (value, *limits) = unify(input, *bounds)
    traced = any(type(bound) is Expr for bound in bounds)  # Not a symbolic number.
    if not value.is_real or (traced and _SHARES_TIES):
        value = value if min is None else maximum(value, limits[0])
        return cast(value if max is None else minimum(value, limits[-1]), dtype)

    def bounded(outside: Expr, bound: Expr) -> Expr:
        return (outside | isnan(bound) if traced else outside).select(bound, value)

    beyond = operator.le if _SHARES_TIES else operator.lt
    if min is not None:
        value = bounded(beyond(value, limits[0]), limits[0])
    if max is not None:
        value = bounded(beyond(limits[-1], value), limits[-1])
    return cast(value, dtype)


@operation("clamp_min")
def clamp_min(input: Expr, min: Operand) -> Expr:
    return clamp(input, min=min)


@operation("clamp_max")
def clamp_max(input: Expr, max: Operand) -> Expr:
    return clamp(input, max=max)


@operation("heaviside")
def heaviside(input: Operand, values: Operand) -> Expr:
    dtype, (x, at_zero) = unify(input, values)
    return _choose(logical_not(x), at_zero, cast(x, floating_type(x)) > 0, dtype)


@operation("nan_to_num")
def nan_to_num(
    input: Expr, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Expr:
    if not input.is_real:
        return input
    largest = torch.finfo(input.dtype).max
    value = isnan(input).select(nan or 0.0, input)
    value = isposinf(input).select(largest if posinf is None else posinf, value)
    value = isneginf(input).select(-largest if neginf is None else neginf, value)
    return cast(value, input.dtype)


@operation("clone")
def clone(input: Expr, *, memory_format: object = None) -> Expr:
    return input


@operation("detach")
def detach(input: Expr) -> Expr:
    return input.unary("detach").labelled(input.dtype) if input.is_real else input


@operation("full_like")
def full_like(
    input: Expr, fill_value: Operand, *, dtype: torch.dtype | None = None, device: object = None
) -> Expr:
    return constant_like(input, fill_value, dtype or input.dtype)


@operation("fill")
def fill(input: Expr, value: Operand) -> Expr:
    return full_like(input, value)


@operation("zeros_like", "zero")
def zeros_like(input: Expr, *, dtype: torch.dtype | None = None, device: object = None) -> Expr:
    return full_like(input, 0, dtype=dtype)


@operation("ones_like")
def ones_like(input: Expr, *, dtype: torch.dtype | None = None, device: object = None) -> Expr:
    return full_like(input, 1, dtype=dtype)


@operation("copy")
def copy(input: Expr, src: Operand) -> Expr:
    return constant_like(input, src, input.dtype)
