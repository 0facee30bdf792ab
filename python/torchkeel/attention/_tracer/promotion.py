"""torch's type promotion and casts, in terms of the program's four types."""

from collections.abc import Sequence

import torch

from .program import KIND, WIDEST, Expr, Operand, SymbolicNumber

_RANK = {"bool": 0, "int": 1, "float": 2, "double": 2}
_NUMBER_KIND = {bool: "bool", int: "int", float: "float"}
# The kinds of tensor, and the types of number that leave their dtype as it is.
_KEEPS_DTYPE = {("int", int), ("float", int), ("float", float), ("double", int), ("double", float)}
_ROUNDING = {torch.float16: "round_to_float16", torch.bfloat16: "round_to_bfloat16"}
_NARROW_INTS = {
    dtype: torch.iinfo(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)
}
# A table, because torch.promote_types is an operator that dispatch modes would record.
_PROMOTED = {(a, b): torch.promote_types(a, b) for a in KIND for b in KIND}


def kind_of(operand: Operand) -> str:
    if isinstance(operand, Expr):
        return operand.kind
    if type(operand) not in _NUMBER_KIND:
        raise TypeError(f"an operand must be a tensor or a number, got {type(operand).__name__}")
    return _NUMBER_KIND[type(operand)]


def result_type(*operands: Operand) -> torch.dtype:
    """Tensors decide the dtype, unless a Python number is of a higher kind than all of them."""
    dtype, number_kind = torch.bool, "bool"
    for operand in operands:
        if type(operand) is Expr:
            dtype = _PROMOTED[dtype, operand.dtype]
        elif _RANK[kind := kind_of(operand)] > _RANK[number_kind]:
            number_kind = kind
    if _RANK[number_kind] <= _RANK[KIND[dtype]]:
        return dtype
    return torch.int64 if number_kind == "int" else _default_float()


def _default_float() -> torch.dtype:
    """A 16-bit default is meant for weights. It could not even tell positions apart."""
    return torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32


def floating_type(*operands: Operand) -> torch.dtype:
    dtype = result_type(*operands)
    return dtype if dtype.is_floating_point else _default_float()


def can_store(value: torch.dtype, destination: torch.dtype) -> bool:
    """Whether an in-place operator may write `value` into `destination`."""
    return _RANK[KIND[value]] <= _RANK[KIND[destination]]


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    """What `value.to(dtype)` gives: narrow floats round, and narrow ints wrap."""
    if value.dtype is dtype:
        return value
    if dtype not in KIND:
        raise TypeError(f"the dtype must be one of {', '.join(map(str, KIND))}, got {dtype}")
    if type(value) is SymbolicNumber and (value.kind, dtype) == ("float", torch.float64):
        return _as_tensor(SymbolicNumber(value.program, value.number, dtype))
    source = value.dtype
    if value.kind != KIND[dtype]:
        value = value.unary("cast", KIND[dtype])
    if source is not torch.bool:
        if dtype in _ROUNDING:
            value = value.unary(_ROUNDING[dtype])
        elif dtype in _NARROW_INTS and _PROMOTED[source, dtype] is not dtype:
            value = _wrapped(value, _NARROW_INTS[dtype])
    return value.labelled(dtype)


def _as_tensor(value: Expr) -> Expr:
    """The same node, which now promotes as a tensor does."""
    return Expr(value.program, value.node, value.kind, value.dtype)


def _wrapped(value: Expr, limits: torch.iinfo) -> Expr:
    # Unlike a modulo, this keeps the bounds of a tile tight when none of its values wraps.
    turns = (value - limits.min).binary("shift_right", limits.bits)
    return value - turns * (1 << limits.bits)


def convert(dtype: torch.dtype, *operands: Operand) -> list[Expr]:
    """The operands of an operation in `dtype`. As in torch, numbers keep their precision."""
    kind = KIND[dtype]
    for operand in operands:
        if isinstance(operand, Expr):
            program = operand.program
            break
    else:
        raise TypeError("one operand must be a tensor")
    converted = []
    for operand in operands:
        if not isinstance(operand, Expr):
            converted.append(program.constant(operand, kind))
        else:
            converted.append(
                cast(operand, WIDEST[kind] if type(operand) is SymbolicNumber else dtype)
            )
    return converted


def unify(*operands: Operand) -> tuple[torch.dtype, Sequence[Expr]]:
    if len(operands) == 2:  # Most of the time there is nothing to promote.
        a, b = operands
        if type(a) is Expr and type(b) is Expr and a.dtype is b.dtype:
            return a.dtype, (a, b)
        if type(a) is Expr and (a.kind, type(b)) in _KEEPS_DTYPE:
            return a.dtype, (a, a.lift(b))
    dtype = result_type(*operands)
    return dtype, convert(dtype, *operands)


def constant_like(anchor: Expr, value: Operand, dtype: torch.dtype) -> Expr:
    """A tensor of `dtype` that holds `value`, in the program of `anchor`."""
    if not isinstance(value, Expr):
        kind = kind_of(value)
        if dtype in (torch.bool, torch.float64) or (kind, dtype) == ("int", torch.float32):
            kind = KIND[dtype]
        elif kind == "float" and not dtype.is_floating_point:
            kind = "double"  # A float would round it before it is truncated.
        value = anchor.program.constant(value, kind)
    return _as_tensor(cast(value, dtype))
