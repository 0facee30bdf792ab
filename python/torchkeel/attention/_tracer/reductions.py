"""Operations that change the shape: reductions of a row to one value, and the way back."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from . import arithmetic
from .arrays import (
    Array,
    Value,
    converted,
    element_at,
    elements,
    elementwise,
    first_element,
    shape_of,
    unsqueeze,
)
from .nodes import Node
from .program import KIND, WIDEST, Expr
from .promotion import cast
from .selection import detach

Dims = int | Sequence[int] | None

# Unrolled, a row's elements can be tabulated and bounded one by one. A longer row is a loop.
_LONGEST_UNROLLED = 8
_LOOPS = {"add": "sum", "max": "greatest"}


def _require_every_dimension(input: Value, dim: Dims) -> None:
    rank = max(len(shape_of(input)), 1)
    dims = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    if sorted(d + rank if d < 0 else d for d in dims) != list(range(rank)):
        raise TypeError(
            f"it must reduce every dimension, got dim={dim} for shape {shape_of(input)}. "
            "Index the others first"
        )


def _count(input: Value) -> int:
    return int(math.prod(shape_of(input)))


def _fold(input: Value, dim: Dims, primitive: str, dtype: torch.dtype) -> Expr:
    """Accumulates in the widest type of `dtype`'s kind, as torch does."""
    _require_every_dimension(input, dim)
    program, terms, count = input.program, converted(input, dtype), _count(input)
    if count == 0:
        return program.constant(primitive == "mul", KIND[dtype])
    if isinstance(terms, Array) and count > _LONGEST_UNROLLED and primitive in _LOOPS:
        place = program.emit(Node("element", "int", value=count))
        return place.binary(_LOOPS[primitive], element_at(terms, place), KIND[dtype])
    return functools.reduce(lambda total, term: total.binary(primitive, term), elements(terms))


def _accumulated(input: Value) -> torch.dtype:
    return input.dtype if input.dtype.is_floating_point else torch.int64


def total(input: Value, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Expr:
    dtype = dtype or _accumulated(input)
    return cast(_fold(input, dim, "add", dtype), dtype)


def product(input: Value, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Expr:
    dtype = dtype or _accumulated(input)
    return cast(_fold(input, dim, "mul", dtype), dtype)


def mean(input: Value, dim: Dims = None) -> Expr:
    if not input.dtype.is_floating_point:
        raise TypeError(f"it needs floats, got {input.dtype}")
    return cast(_fold(input, dim, "add", input.dtype) / _count(input), input.dtype)


def any_of(input: Value, dim: Dims = None) -> Expr:
    if _count(input) > _LONGEST_UNROLLED:
        return _fold(converted(input, torch.bool), dim, "add", torch.int64) > 0
    return _fold(input, dim, "or", torch.bool)


def all_of(input: Value, dim: Dims = None) -> Expr:
    return ~any_of(elementwise(arithmetic.logical_not, [input]), dim)


def dot(input: Value, other: Value) -> Expr:
    if len(shape_of(input)) != 1 or shape_of(input) != shape_of(other):
        shapes = f"{shape_of(input)} and {shape_of(other)}"
        raise TypeError(f"it needs two rows of one length, got shapes {shapes}")
    if input.dtype != other.dtype or input.dtype is torch.bool:
        raise TypeError(f"it needs one numeric dtype, got {input.dtype} and {other.dtype}")
    products = elementwise(Expr.__mul__, [input, other])
    return cast(_fold(products, None, "add", WIDEST[KIND[input.dtype]]), input.dtype)


def greatest(input: Value, dim: Dims = None) -> Expr:
    if _count(input) == 0:
        raise TypeError(f"it needs at least one element, got shape {shape_of(input)}")
    if input.dtype is torch.bool:
        return any_of(input, dim)
    best = _fold(input, dim, "max", input.dtype).labelled(input.dtype)
    if not input.program.needs_gradient(first_element(input)):
        return best

    # As in torch, the elements that tie share the gradient evenly.
    def zero_with_gradient(x: Expr) -> Expr:
        return (x.equals(best) & (abs(x) < math.inf)).select(x - detach(x), 0.0)

    wide = WIDEST[best.kind]
    ties = _fold(elementwise(best.equals, [input]), None, "add", wide)
    zero = _fold(elementwise(zero_with_gradient, [input]), None, "add", wide) / ties
    return (detach(best) + zero).labelled(input.dtype)


def least(input: Value, dim: Dims = None) -> Expr:
    def reflected(x: Expr) -> Expr:  # The least int has no negative.
        return (-x if x.is_real else ~x).labelled(x.dtype)

    return reflected(greatest(elementwise(reflected, [input]), dim))


def _pairwise_or_extremum(
    pairwise: Callable[..., Expr], extremum: Callable[[Value], Expr]
) -> Callable[..., Value]:
    def apply(input: Value, other: Value | None = None) -> Value:
        if other is None:
            return extremum(input)
        if not isinstance(other, Value):
            raise TypeError("its second argument must be a tensor. Use clamp, amin or amax")
        return elementwise(pairwise, [input, other])

    return apply


SHAPE_CHANGING: dict[str, Callable[..., Value]] = {
    "sum": total,
    "prod": product,
    "mean": mean,
    "any": any_of,
    "all": all_of,
    "dot": dot,
    "inner": dot,
    "matmul": dot,
    "amin": least,
    "amax": greatest,
    "min": _pairwise_or_extremum(arithmetic.minimum, least),
    "max": _pairwise_or_extremum(arithmetic.maximum, greatest),
    "unsqueeze": unsqueeze,
}
