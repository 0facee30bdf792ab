"""Transcendental functions and activations, as formulas on floats or doubles.

The compiler differentiates a formula as written, so each is arranged to keep its derivative finite
and accurate as well as its value. The branch that a `select` does not take may overflow freely.
"""

import math

from .arithmetic import isinf, isnan
from .program import Expr, Operand
from .promotion import cast
from .registry import Operation, floating, floating_pair, operation
from .selection import clamp

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805
# Beyond this, x * x + 1 and x * x - 1 both round to x * x.
_HUGE = {"float": 2.0**13, "double": 2.0**27}
# Below this angle, four terms of its series give sinc to the last bit.
_SMALL_ANGLE = {"float": 0.3, "double": 0.04}


def _primitive(name: str) -> Operation:
    return lambda input: input.unary(name)


for _name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    floating(_name)(_primitive(_name))
for _name in ("exp2", "expm1", "log1p", "erf", "erfc"):
    floating(_name, f"special_{_name}")(_primitive(_name))
for _name in ("sin", "cos", "tan"):
    floating(f"a{_name}", f"arc{_name}")(_primitive(f"a{_name}"))


@floating_pair("atan2", "arctan2")
def atan2(input: Expr, other: Expr) -> Expr:
    return input.binary("atan2", other)


@floating("reciprocal")
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@floating("rsqrt")
def rsqrt(x: Expr) -> Expr:
    return 1 / x.unary("sqrt")


@floating("log10")
def log10(x: Expr) -> Expr:
    return x.unary("log2") / math.log2(10)


@floating("frac")
def frac(x: Expr) -> Expr:
    return x - x.unary("trunc")


@floating("deg2rad")
def deg2rad(x: Expr) -> Expr:
    return x * (math.pi / 180)


@floating("rad2deg")
def rad2deg(x: Expr) -> Expr:
    return x * (180 / math.pi)


def _magnitude(x: Expr) -> Expr:
    """|x| with a slope of 1 at zero, for formulas that switch branch on `x < 0`."""
    return (x < 0).select(-x, x)


@floating("asinh", "arcsinh")
def asinh(x: Expr) -> Expr:
    a = _magnitude(x)
    moderate = (a + a * a / (1 + (1 + a * a).unary("sqrt"))).unary("log1p")
    result = (a > _HUGE[x.kind]).select(a.unary("log") + math.log(2), moderate)
    return (x < 0).select(-result, result)


@floating("acosh", "arccosh")
def acosh(x: Expr) -> Expr:
    moderate = (x - 1 + (x - 1).unary("sqrt") * (x + 1).unary("sqrt")).unary("log1p")
    return (x > _HUGE[x.kind]).select(x.unary("log") + math.log(2), moderate)


@floating("atanh", "arctanh")
def atanh(x: Expr) -> Expr:
    return 0.5 * (x.unary("log1p") - (-x).unary("log1p"))


@floating("sinc", "special_sinc")
def sinc(x: Expr) -> Expr:
    angle = x * math.pi
    square = angle * angle
    # Near zero the quotient's derivative cancels, so the series takes over.
    series = 1 + square * (-1 / 6 + square * (1 / 120 - square * (1 / 5040)))
    return (abs(angle) < _SMALL_ANGLE[x.kind]).select(series, angle.unary("sin") / angle)


@floating("special_ndtr")
def ndtr(x: Expr) -> Expr:
    return 0.5 * (x * -math.sqrt(0.5)).unary("erfc")


@floating("logit", "special_logit")
def logit(x: Expr, eps: float | None = None) -> Expr:
    if eps is not None:
        x = (x < eps).select(eps, (x > 1 - eps).select(1 - eps, x))
    return (x / (1 - x)).unary("log")


@floating_pair("hypot")
def hypot(input: Expr, other: Expr) -> Expr:
    # Any scale gives the same function, so the scale needs no derivative.
    scale = abs(input).binary("max", abs(other)).unary("detach")
    a, b = input / scale, other / scale
    length = scale * (a * a + b * b).unary("sqrt")
    return (isinf(input) | isinf(other)).select(math.inf, scale.equals(0).select(0.0, length))


@floating_pair("ldexp")
def ldexp(input: Expr, other: Expr) -> Expr:
    return input * other.unary("exp2")


def _log_of_sum(a: Expr, b: Expr, exponential: str, log_of_base: float) -> Expr:
    high, low = (a < b).select(b, a), (a < b).select(a, b)
    total = high + (low - high).unary(exponential).unary("log1p") / log_of_base
    return (a.equals(b) & abs(a).equals(math.inf)).select(a, total)


@floating_pair("logaddexp")
def logaddexp(input: Expr, other: Expr) -> Expr:
    return _log_of_sum(input, other, "exp", 1.0)


@floating_pair("logaddexp2")
def logaddexp2(input: Expr, other: Expr) -> Expr:
    return _log_of_sum(input, other, "exp2", math.log(2))


def _times_logarithm(x: Expr, y: Expr, logarithm: Expr) -> Expr:
    undefined = x.equals(0) & ~isnan(y) & ~(abs(logarithm) < math.inf)
    return undefined.select(0.0, x * logarithm)


@floating_pair("xlogy", "special_xlogy")
def xlogy(input: Expr, other: Expr) -> Expr:
    return _times_logarithm(input, other, other.unary("log"))


@floating_pair("special_xlog1py")
def xlog1py(input: Expr, other: Expr) -> Expr:
    return _times_logarithm(input, other, other.unary("log1p"))


@floating("sigmoid", "special_expit")
def sigmoid(x: Expr) -> Expr:
    small = (-_magnitude(x)).unary("exp")
    return (x < 0).select(small, 1.0) / (1 + small)


@floating("log_sigmoid")
def log_sigmoid(x: Expr) -> Expr:
    return (x < 0).select(x, 0.0) - (-_magnitude(x)).unary("exp").unary("log1p")


@floating("softplus")
def softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    scaled = x * beta
    return (scaled > threshold).select(x, log_sigmoid(-scaled) / -beta)


@floating("softsign")
def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


@floating("tanhshrink")
def tanhshrink(x: Expr) -> Expr:
    return x - x.unary("tanh")


@floating("gelu")
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * ndtr(x)
    if approximate != "tanh":
        raise TypeError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


@floating("silu")
def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


@floating("mish")
def mish(x: Expr) -> Expr:
    return x * softplus(x).unary("tanh")


@operation("threshold", "_threshold")
def threshold(input: Expr, threshold: Operand, value: Operand) -> Expr:
    return cast((input <= threshold).select(value, input), input.dtype)


@operation("relu")
def relu(input: Expr) -> Expr:
    return threshold(input, 0, 0) if input.is_real else clamp(input, min=0)


@operation("hardtanh")
def hardtanh(input: Expr, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Expr:
    upper = (input >= max_val).select(max_val, input)
    return cast((input <= min_val).select(min_val, upper), input.dtype)


@operation("relu6")
def relu6(input: Expr) -> Expr:
    return hardtanh(input, 0, 6)


@floating("hardsigmoid")
def hardsigmoid(x: Expr) -> Expr:
    return relu6(x + 3) / 6


@floating("hardswish")
def hardswish(x: Expr) -> Expr:
    return x * hardsigmoid(x)


@floating("leaky_relu")
def leaky_relu(x: Expr, negative_slope: float = 0.01) -> Expr:
    return (x > 0).select(x, x * negative_slope)


@floating("elu")
def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return (x > 0).select(x, x.unary("expm1") * alpha)


@floating("celu")
def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return (x > 0).select(x, (x / alpha).unary("expm1") * alpha)


@floating("selu")
def selu(x: Expr) -> Expr:
    return elu(x, _SELU_ALPHA) * _SELU_SCALE


@floating("hardshrink")
def hardshrink(x: Expr, lambd: float = 0.5) -> Expr:
    return (abs(x) <= lambd).select(0.0, x)


@floating("softshrink")
def softshrink(x: Expr, lambd: float = 0.5) -> Expr:
    return (abs(x) <= lambd).select(0.0, (x < 0).select(x + lambd, x - lambd))
