"""Arithmetic, comparisons and logic, with torch's promotion and gradients."""

import math

import torch

from .errors import located
from .program import REALS, Expr, Operand
from .promotion import cast, convert, floating_type, kind_of, unify
from .registry import Operation, floating_pair, operation

# The operations that refuse an integer divisor of zero, when they are given no options.
DIVISIONS = frozenset(("floor_divide", "remainder", "fmod"))


def _require_numeric(dtype: torch.dtype) -> None:
    if dtype is torch.bool:
        raise TypeError("it is not defined on bools. Use ~, &, | or ^, or cast them with .int()")


def _require_integral(dtype: torch.dtype) -> None:
    if dtype.is_floating_point:
        raise TypeError(f"it needs bools or integers, got {dtype}")


def _require_divisor(divisor: Expr) -> None:
    """Floats give an infinity or NaN, but no integer stands for those."""
    if divisor.kind == "int" and divisor.program.known_value(divisor) == 0:
        raise ValueError(located("flex_attention: an integer divisor must not be zero, got 0"))


def _primitive(name: str, on_bools: str = "") -> Operation:
    def apply(input: Operand, other: Operand) -> Expr:
        dtype, (a, b) = unify(input, other)
        if dtype is torch.bool and on_bools:
            return a.binary(on_bools, b)
        _require_numeric(dtype)
        if name in ("floor_div", "mod"):
            _require_divisor(b)
        return cast(a.binary(name, b), dtype)

    return apply


_add = _primitive("add", on_bools="or")
_sub = _primitive("sub")
_pow = _primitive("pow")
mul = operation("mul", "multiply")(_primitive("mul", on_bools="and"))
minimum = operation("minimum")(_primitive("min", on_bools="and"))
maximum = operation("maximum")(_primitive("max", on_bools="or"))
floor_divide = operation("floor_divide")(_primitive("floor_div"))
operation("remainder")(_primitive("mod"))


@operation("add")
def add(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Expr:
    if alpha is None:
        return _add(input, other)
    dtype, (a, b, factor) = unify(input, other, alpha)
    return a | (b & factor) if dtype is torch.bool else cast(a + b * factor, dtype)


@operation("sub", "subtract")
def sub(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Expr:
    if alpha is None:
        return _sub(input, other)
    dtype, (a, b, factor) = unify(input, other, alpha)
    _require_numeric(dtype)
    return cast(a - b * factor, dtype)


@operation("rsub")
def rsub(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Expr:
    return sub(other, input, alpha=alpha)


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    _require_divisor(b)
    floored = a.binary("floor_div", b)
    return (a.binary("mod", b).differs(0) & ((a < 0) ^ (b < 0))).select(floored + 1, floored)


@operation("div", "divide", "true_divide")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        dtype = floating_type(input, other)
        a, b = convert(dtype, input, other)
        return cast(a / b, dtype)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise TypeError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    dtype, (a, b) = unify(input, other)
    _require_numeric(dtype)
    return cast((a / b).unary("trunc") if a.is_real else _truncated_quotient(a, b), dtype)


@operation("fmod")
def fmod(input: Operand, other: Operand) -> Expr:
    dtype, (a, b) = unify(input, other)
    _require_numeric(dtype)
    if a.is_real:
        return cast(a.binary("fmod", b), dtype)
    return cast(a - _truncated_quotient(a, b) * b, dtype)


@operation("pow")
def power(input: Operand, exponent: Operand) -> Expr:
    if type(exponent) is int and exponent < 0 and kind_of(input) not in REALS:
        raise TypeError(f"an integer has no negative integer power, got {exponent}. Use .float()")
    return _pow(input, exponent)


@operation("float_power")
def float_power(input: Operand, exponent: Operand) -> Expr:
    a, b = convert(torch.float64, input, exponent)
    return cast(a.binary("pow", b), torch.float64)


@operation("square")
def square(input: Expr) -> Expr:
    base = cast(input, torch.int64) if input.kind == "bool" else input
    return mul(base, base)


@operation("neg", "negative")
def neg(input: Expr) -> Expr:
    _require_numeric(input.dtype)
    return cast(-input, input.dtype)


@operation("positive")
def positive(input: Expr) -> Expr:
    _require_numeric(input.dtype)
    return input


@operation("abs", "absolute")
def absolute(input: Expr) -> Expr:
    _require_numeric(input.dtype)
    return cast(abs(input), input.dtype)


@operation("sign", "sgn")
def sign(input: Expr) -> Expr:
    if input.kind == "bool":
        return input
    signs = (input > 0).unary("cast", input.kind) - (input < 0).unary("cast", input.kind)
    return signs.labelled(input.dtype)


def _rounding(name: str) -> Operation:
    def apply(input: Expr) -> Expr:
        return input.unary(name).labelled(input.dtype) if input.is_real else input

    return apply


operation("floor")(_rounding("floor"))
operation("ceil")(_rounding("ceil"))
operation("trunc", "fix")(_rounding("trunc"))


@operation("round", "special_round")
def round_to(input: Expr, *, decimals: int = 0) -> Expr:
    if not input.is_real:
        return input
    if decimals == 0:
        return input.unary("round").labelled(input.dtype)
    step = 10.0 ** abs(decimals)
    if decimals > 0:
        return cast((input * step).unary("round") / step, input.dtype)
    return cast((input / step).unary("round") * step, input.dtype)


@operation("lerp")
def lerp(input: Operand, end: Operand, weight: Operand) -> Expr:
    dtype = floating_type(input, end, weight)
    a, b, w = convert(dtype, input, end, weight)
    # Stepping from the nearer end makes the weights 0 and 1 exact.
    return cast((abs(w) < 0.5).select(a + w * (b - a), b - (b - a) * (1 - w)), dtype)


@operation("addcmul")
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Expr:
    dtype, (a, b, c, factor) = unify(input, tensor1, tensor2, value)
    return cast(a + factor * b * c, dtype)


@operation("addcdiv")
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Expr:
    dtype = floating_type(input, tensor1, tensor2, value)
    a, b, c, factor = convert(dtype, input, tensor1, tensor2, value)
    return cast(a + factor * b / c, dtype)


def _comparison(name: str, *, swapped: bool = False) -> Operation:
    def apply(input: Operand, other: Operand) -> Expr:
        dtype, (a, b) = unify(input, other)
        if dtype is torch.bool:
            a, b = convert(torch.int64, a, b)
        elif dtype.is_floating_point:
            # Here torch rounds a number to a half type, so that bfloat16(0.1) == 0.1.
            a, b = cast(a, dtype), cast(b, dtype)
        return b.binary(name, a, "bool") if swapped else a.binary(name, b, "bool")

    return apply


operation("lt", "less")(_comparison("less"))
operation("le", "less_equal")(_comparison("less_equal"))
operation("gt", "greater")(_comparison("less", swapped=True))
operation("ge", "greater_equal")(_comparison("less_equal", swapped=True))
operation("eq")(_comparison("equal"))
operation("ne", "not_equal")(_comparison("not_equal"))


def _never(input: Expr) -> Expr:
    return input.program.constant(False, "bool")


@operation("isnan")
def isnan(input: Expr) -> Expr:
    return input.differs(input) if input.is_real else _never(input)


@operation("isposinf")
def isposinf(input: Expr) -> Expr:
    return input.equals(math.inf) if input.is_real else _never(input)


@operation("isneginf")
def isneginf(input: Expr) -> Expr:
    return input.equals(-math.inf) if input.is_real else _never(input)


@operation("isinf")
def isinf(input: Expr) -> Expr:
    return isposinf(input) | isneginf(input)


@operation("isfinite")
def isfinite(input: Expr) -> Expr:
    return abs(input) < math.inf if input.is_real else ~_never(input)


@operation("isclose")
def isclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Expr:
    a, b = convert(floating_type(input, other), input, other)
    gap = abs(a - b)
    close = a.equals(b) | (isfinite(gap) & (gap <= abs(b * rtol) + atol))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@operation("signbit")
def signbit(input: Expr) -> Expr:
    value = cast(input, floating_type(input))
    return (value < 0) | (1 / value < 0)  # The second finds -0.


@floating_pair("copysign")
def copysign(input: Expr, other: Expr) -> Expr:
    return signbit(other).select(-abs(input), abs(input))


def _bitwise(name: str) -> Operation:
    def apply(input: Operand, other: Operand) -> Expr:
        dtype, (a, b) = unify(input, other)
        _require_integral(dtype)
        if name.startswith("shift"):
            _require_numeric(dtype)
        return cast(a.binary(name, b), dtype)

    return apply


def _logical(name: str) -> Operation:
    def apply(input: Operand, other: Operand) -> Expr:
        a, b = convert(torch.bool, input, other)
        return a.binary(name, b)

    return apply


for _name in ("and", "or", "xor"):
    operation(f"bitwise_{_name}")(_bitwise(_name))
    operation(f"logical_{_name}")(_logical(_name))
operation("bitwise_left_shift")(_bitwise("shift_left"))
operation("bitwise_right_shift")(_bitwise("shift_right"))


@operation("bitwise_not")
def bitwise_not(input: Expr) -> Expr:
    _require_integral(input.dtype)
    return cast(~input, input.dtype)


@operation("logical_not")
def logical_not(input: Expr) -> Expr:
    return ~cast(input, torch.bool)
