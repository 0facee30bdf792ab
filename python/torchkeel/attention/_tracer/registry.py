"""The table of elementwise operations, under the names that torch gives its functions."""

from collections.abc import Callable
from typing import Any, TypeVar

from .program import Expr, Operand
from .promotion import cast, convert, floating_type

# Parameters are named as in torch, so that keyword arguments carry over.
Operation = Callable[..., Expr]
_Operation = TypeVar("_Operation", bound=Operation)

ELEMENTWISE: dict[str, Operation] = {}


def operation(*names: str) -> Callable[[_Operation], _Operation]:
    def register(function: _Operation) -> _Operation:
        ELEMENTWISE.update(dict.fromkeys(names, function))
        return function

    return register


def floating(*names: str) -> Callable[[_Operation], _Operation]:
    """Registers a formula of one operand. Ints promote, and half types round just once."""

    def register(formula: _Operation) -> _Operation:
        @operation(*names)
        def promoting(input: Operand, *args: Any, **kwargs: Any) -> Expr:
            dtype = floating_type(input)
            return cast(formula(*convert(dtype, input), *args, **kwargs), dtype)

        return formula

    return register


def floating_pair(*names: str) -> Callable[[_Operation], _Operation]:
    """Like `floating`, for two operands."""

    def register(formula: _Operation) -> _Operation:
        @operation(*names)
        def promoting(input: Operand, other: Operand) -> Expr:
            dtype = floating_type(input, other)
            return cast(formula(*convert(dtype, input, other)), dtype)

        return formula

    return register
