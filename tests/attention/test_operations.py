"""Every supported operation gives torch's dtype, value and derivative."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from probes import assert_tables, samples, values_and_slopes

from torchkeel.attention._tracer.registry import ELEMENTWISE

# They include the kinks of the piecewise functions, and arguments whose exponential overflows.
ANYWHERE = [-128, -24, -6, -3, -2.5, -1, -0.5, -(2**-10), 0, 2**-10, 0.25, 0.5, 1, 3, 6, 24, 128]
MODERATE = [-6, -3, -2.5, -1, -0.5, -(2**-10), 0, 2**-10, 0.25, 0.5, 1, 1.5, 3, 6]
POSITIVE = [2**-10, 0.25, 0.5, 1, 1.5, 3, 24, 2**20]
WITHIN_ONE = [2**-10, 0.125, 0.25, 0.5, 0.75, 0.875]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


# Each group is one program: its points, and its functions of the score.
DIFFERENTIABLE = {
    "arithmetic": (
        ANYWHERE,
        {
            **named(torch, "neg positive abs square sign floor ceil trunc round frac deg2rad"),
            "polynomial": lambda s: 2 - s * s + 3 * s / 7,
            "alpha": lambda s: torch.add(s, s * s, alpha=3) + torch.sub(1, s, alpha=2),
            "cube": lambda s: s**3,
            "modulo": lambda s: s % 1.75 + torch.fmod(s, -1.75),
            "rounded quotient": lambda s: torch.div(s, 1.75, rounding_mode="trunc") * s,
            "lerp": lambda s: torch.lerp(s, s * s, 0.25) + torch.lerp(s, 2 * s, 0.75),
            "addcmul": lambda s: torch.addcmul(s, s, s, value=2),
            "addcdiv": lambda s: torch.addcdiv(s, s, s * s + 1, value=2),
            "detach": lambda s: s * s.detach(),
            "through an int": lambda s: s * s.long(),
            "through bfloat16": lambda s: s.bfloat16().to(s.dtype) * s,
        },
    ),
    "selection": (
        ANYWHERE,
        {
            "clamp": lambda s: s.clamp(-1, 3) + 2 * s.clamp(min=0) + 4 * s.clamp_max(6),
            "traced bounds": lambda s: torch.clamp(s * s, s * 3, s * 3 + 18),
            "traced bound": lambda s: torch.clamp(s * s, min=s) + s.clamp_max(s * s * 2),
            "minimum": lambda s: torch.minimum(s, s * s),
            "maximum": lambda s: torch.maximum(s, s * s),
            "fmin": lambda s: torch.fmin(s, s * s),
            "fmax": lambda s: torch.fmax(s, s * s),
            "where": lambda s: torch.where(s > 0.5, s * s, -s),
            "masked_fill": lambda s: s.masked_fill(s < 0, 2),
            "copysign": lambda s: torch.copysign(s, s - 2),
            "nan_to_num": torch.nan_to_num,
            "threshold": lambda s: F.threshold(s, 0.5, -2),
            **named(F, "relu relu6 hardtanh hardsigmoid leaky_relu hardshrink softshrink softsign"),
            "hardswish": lambda s: F.hardswish(s + 0.125),
        },
    ),
    "sigmoids": (
        ANYWHERE,
        {
            **named(F, "sigmoid logsigmoid softplus silu mish tanh tanhshrink"),
            "sharp softplus": lambda s: F.softplus(s, beta=4, threshold=1000),
        },
    ),
    "exponential units": (
        ANYWHERE,
        {
            **named(F, "gelu elu selu celu"),
            "tanh gelu": lambda s: F.gelu(s, approximate="tanh"),
            "logaddexp": lambda s: torch.logaddexp(s, -s),
            "logaddexp2": lambda s: torch.logaddexp2(s, 2 * s),
            "asinh": lambda s: torch.asinh(s) + torch.asinh(s * 2.0**70) * (s != 0),
            "hypot": lambda s: torch.hypot(s * 2.0**70, (s + 1) * 2.0**70) / 2.0**70,
        },
    ),
    "exponentials": (
        MODERATE,
        {
            **named(torch, "exp exp2 expm1 sinh cosh erf erfc"),
            "ndtr": torch.special.ndtr,
            "traced exponent": lambda s: 2**s + 1.5**s,
        },
    ),
    "trigonometry": (
        MODERATE,
        {
            **named(torch, "sin cos tan atan sinc"),
            "atan2": lambda s: torch.atan2(s, s * s - 2),
        },
    ),
    "logarithms": (
        POSITIVE,
        {
            **named(torch, "log log2 log10 log1p sqrt rsqrt reciprocal"),
            "acosh": lambda s: torch.acosh(s + 1),
            "power": lambda s: s**0.3 + s**-2,
            "xlogy": lambda s: torch.xlogy(s, s),
        },
    ),
    "inverses": (
        WITHIN_ONE,
        {
            **named(torch, "asin acos atanh logit"),
            "clamped logit": lambda s: torch.logit(s, eps=0.2),
            "xlog1py": lambda s: torch.special.xlog1py(s, s),
            "both traced": lambda s: s**s,
        },
    ),
}


@pytest.mark.parametrize("group", DIFFERENTIABLE)
def test_value_and_derivative_match_torch_in_float64(group, device):
    points, functions = DIFFERENTIABLE[group]
    points = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    values, slopes = values_and_slopes(list(functions.values()), points.detach(), device)
    # A formula takes a handful of float32 roundings. The GPU also rounds dS and dQ to bfloat16.
    rounding = 16 * torch.finfo(torch.float32).eps
    slope_rounding = rounding + (0 if device == "cpu" else torch.finfo(torch.bfloat16).eps)
    for name, value, slope in zip(functions, values, slopes, strict=True):
        wanted = functions[name](points)
        (wanted_slope,) = torch.autograd.grad(wanted.sum(), points)
        torch.testing.assert_close(
            {f"value of {name}": value}, {f"value of {name}": wanted}, rtol=rounding, atol=rounding
        )
        torch.testing.assert_close(
            {f"slope of {name}": slope},
            {f"slope of {name}": wanted_slope},
            rtol=slope_rounding,
            atol=rounding,
        )


def table_of(function, first, second, device="cpu"):
    """A case for `assert_tables`: `function` on every pair of samples of two dtypes."""
    a, b = samples(first), samples(second)
    wanted = function(*[x.clone() for x in torch.broadcast_tensors(a[:, None], b)])
    a, b = samples(first, device), samples(second, device)
    return lambda q, k: function(a[q], b[k]), wanted


def nonzero(divisor):
    return divisor + (divisor == 0)


INTEGRAL = {
    **named(operator, "add sub mul and_ or_ xor lt le gt ge eq ne"),
    **named(torch, "minimum maximum logical_and logical_or logical_xor"),
    "floor division": lambda a, b: a // nonzero(b),
    "modulo": lambda a, b: a % nonzero(b),
    "truncating division": lambda a, b: torch.div(a, nonzero(b), rounding_mode="trunc"),
    "fmod": lambda a, b: torch.fmod(a, nonzero(b)),
    "shifts": lambda a, b: (a << b) ^ (a >> b),
    "power": lambda a, b: a ** (b % 7),
    "numbers on the left": lambda a, b: (7 - a) * (100 // nonzero(b)) + (5 & b) + 2 ** (b % 5),
    "unary": lambda a, b: ~a + abs(b) * -a + b.sign(),
    "clamp": lambda a, b: a.clamp(-3, 50) + torch.clamp(a, min=b),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_integer_operations_have_torchs_signs_and_wrap(dtype, device):
    cases = {name: table_of(op, dtype, dtype, device) for name, op in INTEGRAL.items()}
    assert_tables(cases, device)


EXACT_ON_FLOATS = {
    **named(operator, "add mul lt le eq ne"),
    **named(torch, "minimum maximum fmin fmax copysign isclose"),
    "classes": lambda a, b: a.isnan() + 2 * a.isinf() + 4 * b.isfinite() + 8 * b.isneginf(),
    "clamp": lambda a, b: torch.clamp(a, min=b),
    "nan_to_num": lambda a, b: torch.nan_to_num(a, nan=3, posinf=4),
    "round": lambda a, b: a.round() + b.floor(),
    "bfloat16": lambda a, b: (a * 1.37).bfloat16() * (b * 1.37).bfloat16(),
    "float16": lambda a, b: (a * 10001.0).half() + b.half(),
    "to an integer": lambda a, b: (a.nan_to_num(0, 0, 0) * 1.5).int() + b.bool(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_exact_float_operations_treat_infinity_and_nan_as_torch_does(device, dtype):
    cases = {name: table_of(op, dtype, dtype, device) for name, op in EXACT_ON_FLOATS.items()}
    assert_tables(cases, device)


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_type_promotion_and_casts_follow_torch(first):
    functions = [operator.add, operator.mul, operator.lt, torch.maximum]
    functions.append(lambda a, b: torch.where(a != 0, a, b))
    functions.append(lambda a, b: a.nan_to_num(0, 0, 0).long().to(b.dtype))
    cases = {
        (second, position): table_of(function, first, second)
        for second in DTYPES
        for position, function in enumerate(functions)
    }
    for number in (True, 3, 2.5):
        cases[repr(number)] = table_of(lambda a, b, n=number: a * n + (b == n), first, first)
    assert_tables(cases)


def spellings(name):
    """The ways to call the operation `name`, as a function or as a method."""
    public = {"log_sigmoid": "logsigmoid", "_threshold": "threshold"}.get(name, name)
    modules = [torch.special] if name.startswith("special_") else [torch, F]
    public = public.removeprefix("special_")
    found = {f"{m.__name__}.{public}": getattr(m, public) for m in modules if hasattr(m, public)}
    for method in (name, f"{name}_"):
        if hasattr(torch.Tensor, method):
            found[f".{method}"] = lambda x, *rest, method=method: getattr(x, method)(*rest)
    return found


def arguments_of(name, a, b):
    """Candidate argument lists. The first that torch accepts is used."""
    special = {
        "where": [(a != 0, a, b), (a, a != 0, b)],
        "masked_fill": [(a, b != 0, 3)],
        "lerp": [(a.clamp(-9, 9), b.clamp(-9, 9), 0.25)] if a.is_floating_point() else [],
        "full_like": [(a, 3)],
        "fill": [(a, 3)],
        "copy": [(a, b.nan_to_num(0, 0, 0))],  # No integer stands for NaN or infinity.
        "threshold": [(a, 1, 3)],
        "_threshold": [(a, 1, 3)],
        "addcmul": [(a, b, b)],
        "addcdiv": [(a, b, b)],
    }
    return special.get(name, [(a,), (a, b)])


SWEPT_DTYPES = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.int32,) * 2]
SWEPT_DTYPES += [(torch.int64, torch.float32), (torch.bool,) * 2, (torch.float64,) * 2]


def swept_case(name, function, dtypes):
    for choice in range(2):

        def call(a, b, choice=choice):
            if not b.is_floating_point() and b.dtype != torch.bool:
                b = b % 5 + 1  # A valid divisor, exponent and shift.
            return function(*arguments_of(name, a, b)[choice])

        try:
            return table_of(call, *dtypes)
        except (RuntimeError, TypeError, IndexError):
            continue
    return None


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_spelling_of_an_operation_matches_torch(name, monkeypatch):
    # On AVX-512, oneDNN's gelu is approximate and makes NaN of infinity.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    cases = {}
    for (spelling, function), dtypes in itertools.product(spellings(name).items(), SWEPT_DTYPES):
        if case := swept_case(name, function, dtypes):
            cases[spelling, dtypes] = case
    assert cases
    assert_tables(cases, ulps=4)


def test_numbers_beyond_float32_round_to_infinity_or_zero():
    def function(a, b):
        return (a * 1e300).clamp(-math.pi, math.pi) + b * 1e-300

    assert_tables({"extremes": table_of(function, torch.float32, torch.float32)})
