"""The `precision` argument."""

from typing import Any, Literal

from ._checks import refuse_gradients
from ._operators import NO_GRADIENTS_IN_8_BITS, Fields, completed

Precision = Literal["8bit"] | None


def with_precision(op: str, precision: object, inputs: tuple[Any, ...]) -> Fields:
    """Completes `inputs`, the first fields of `Inputs`, for a precision other than None."""
    if not isinstance(precision, str) or precision != "8bit":
        raise ValueError(f'{op}: precision must be None or "8bit", got {precision!r}')
    refuse_gradients(f"{op}: {NO_GRADIENTS_IN_8_BITS}", *inputs[:3])
    return (*completed(inputs)[:-1], True)
