"""Operations that change the shape: reductions of a row to one value, and the way back."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from . import arithmetic
from .arrays import Value, converted, elements, elementwise, shape_of, unsqueeze
from .nodes import Number
from .program import KIND, WIDEST, Expr
from .promotion import cast

Dims = int | Sequence[int] | None


def _elements(input: Value, dim: Dims) -> list[Expr]:
    rank = max(len(shape_of(input)), 1)
    dims = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    if sorted(d + rank if d < 0 else d for d in dims) != list(range(rank)):
        raise TypeError(
            f"it must reduce every dimension, got dim={dim} for shape {shape_of(input)}. "
            "Index the others first"
        )
    return elements(input)


def _fold(input: Value, dim: Dims, primitive: str, empty: Number, dtype: torch.dtype) -> Expr:
    """Accumulates in the widest type of `dtype`'s kind, as torch does."""
    terms = _elements(converted(input, dtype), dim)
    if not terms:
        return input.program.constant(empty, KIND[dtype])
    return functools.reduce(lambda total, term: total.binary(primitive, term), terms)


def _accumulated(input: Value) -> torch.dtype:
    return input.dtype if input.dtype.is_floating_point else torch.int64


def total(input: Value, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Expr:
    dtype = dtype or _accumulated(input)
    return cast(_fold(input, dim, "add", 0, dtype), dtype)


def product(input: Value, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Expr:
    dtype = dtype or _accumulated(input)
    return cast(_fold(input, dim, "mul", 1, dtype), dtype)


def mean(input: Value, dim: Dims = None) -> Expr:
    if not input.dtype.is_floating_point:
        raise TypeError(f"it needs floats, got {input.dtype}")
    return cast(_fold(input, dim, "add", 0, input.dtype) / math.prod(shape_of(input)), input.dtype)


def any_of(input: Value, dim: Dims = None) -> Expr:
    return _fold(input, dim, "or", False, torch.bool)


def all_of(input: Value, dim: Dims = None) -> Expr:
    return _fold(input, dim, "and", True, torch.bool)


def dot(input: Value, other: Value) -> Expr:
    if len(shape_of(input)) != 1 or shape_of(input) != shape_of(other):
        shapes = f"{shape_of(input)} and {shape_of(other)}"
        raise TypeError(f"it needs two rows of one length, got shapes {shapes}")
    if input.dtype != other.dtype or input.dtype is torch.bool:
        raise TypeError(f"it needs one numeric dtype, got {input.dtype} and {other.dtype}")
    products = elementwise(Expr.__mul__, [input, other])
    return cast(_fold(products, None, "add", 0, WIDEST[KIND[input.dtype]]), input.dtype)


def _extremum(pairwise: Callable[..., Expr]) -> Callable[..., Expr]:
    def apply(input: Value, dim: Dims = None) -> Expr:
        terms = _elements(input, dim)
        if not terms:
            raise TypeError(f"it needs at least one element, got shape {shape_of(input)}")
        return functools.reduce(pairwise, terms)

    return apply


def _pairwise_or_extremum(pairwise: Callable[..., Expr]) -> Callable[..., Value]:
    def apply(input: Value, other: Value | None = None) -> Value:
        if other is None:
            return _extremum(pairwise)(input)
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
    "amin": _extremum(arithmetic.minimum),
    "amax": _extremum(arithmetic.maximum),
    "min": _pairwise_or_extremum(arithmetic.minimum),
    "max": _pairwise_or_extremum(arithmetic.maximum),
    "unsqueeze": unsqueeze,
}
