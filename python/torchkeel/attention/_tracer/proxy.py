"""The stand-in for a tensor that a modification receives."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from . import functions as functions  # Importing it fills the registry.
from .arithmetic import DIVISIONS
from .arrays import (
    Value,
    capture,
    converted,
    elementwise,
    first_element,
    shape_of,
    subscript,
)
from .errors import TraceError, UnlocatedError, located, unsupported
from .nodes import Node
from .program import KIND, Expr, Program, SymbolicNumber
from .promotion import can_store, constant_like
from .reductions import SHAPE_CHANGING
from .registry import ELEMENTWISE
from .views import Detached, Indexed, Unsqueezed, Variable, is_contiguous, link, store

_Result = TypeVar("_Result")

_NOT_IN_THE_TABLE = (
    "it is not among the operations in docs/reference/modifications.md. Write it with those, or "
    "compute it before the call and capture the result"
)
_NO_VALUE = "one trace serves every position, so it has no single value"
_GET_ITEM = Tensor.__getitem__
# Custom operators whose value and derivative are those of an operation in the table.
_CUSTOM_OPERATORS = {"torch._ops.approx.tanh": "tanh"}  # From attn-gym.
# The operations whose result shares memory with their operand.
_VIEWS = {"detach": Detached(), "unsqueeze": Unsqueezed()}
# For `_replayed`: the new nodes, and the result's place, kind and dtype.
_STEPS: dict[tuple[Any, ...], tuple[list[Node], int, str, torch.dtype]] = {}
_REMEMBERED_STEPS = 4096
_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_SYMBOLIC_DTYPES = {
    torch.SymBool: torch.bool,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float32,
}
_ARITHMETIC_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "div": "div",  # torch's own name for `tensor / x` in some versions.
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "matmul": "matmul",
}
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_UNARY_OPERATORS = {"neg": "neg", "abs": "abs", "pos": "positive", "invert": "bitwise_not"}


class Traced(Variable):
    """Records what is done to it. Like a tensor it is mutable, so aliases see in-place changes."""

    __slots__ = ()
    # Makes `numpy.float32(2) * traced` come to __rmul__.
    __array_priority__ = 1000

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is _GET_ITEM:
            return _index(*args)
        name, kwargs = function.__name__, dict(kwargs or {})
        # Operations are found by name, and only torch's own mean what their names say.
        module = getattr(function, "__module__", None) or "torch"
        if module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
            return _call_custom(f"{module}.{name}", args)
        if name == "__getitem__":
            return _index(*args)
        if function is Tensor.where:
            return Traced.where(*args, **kwargs)
        if name in ("to", "type_as"):
            return args[0].to(next(x for x in (*args, *kwargs.values()) if type(x) is cls).dtype)
        if name in _OPERATOR_METHODS:
            return _OPERATOR_METHODS[name](*args)
        if kwargs.pop("inplace", False):
            name += "_"
        return _call(name, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return lambda: self.to(_CASTS[name])
        if name.removesuffix("_") in ELEMENTWISE or name in SHAPE_CHANGING:
            return lambda *args, **kwargs: _call(name, (self, *args), kwargs)
        raise _UnknownAttributeError(str(unsupported(f".{name}", _NOT_IN_THE_TABLE)))

    def __getitem__(self, index: Any) -> Traced:
        return _index(self, index)

    def __iter__(self) -> Iterator[Traced]:
        if not self.shape:
            raise unsupported("iteration", "a traced index or score has no dimensions")
        return (self[position] for position in range(self.shape[0]))

    def __repr__(self) -> str:
        return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.program.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(shape_of(self.value))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def contiguous(self, memory_format: object = None) -> Traced:
        return self if is_contiguous(self) else Traced(self.value)

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> Traced:
        """A traced value is always where the kernel runs, so another device only makes a copy."""
        dtype = self.dtype
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Tensor | Traced):
                dtype = argument.dtype
                copy |= argument.device.type != self.device.type
            elif isinstance(argument, torch.dtype | type):
                dtype = _as_dtype(argument)
            elif isinstance(argument, str | torch.device):
                copy |= _as_device(argument).type != self.device.type
        if dtype is self.dtype and not copy:
            return self
        return Traced(_guarded("a cast", converted, self.value, dtype))

    def type_as(self, other: Tensor | Traced) -> Traced:
        return self.to(other.dtype)

    def type(self, dtype: torch.dtype) -> Traced:
        if not isinstance(dtype, torch.dtype):
            raise unsupported(".type", f"it needs a torch.dtype, got {dtype!r}")
        return self.to(dtype)

    def where(self, condition: Any, other: Any) -> Traced:
        return _call("where", (condition, self, other), {})

    def new_tensor(self, data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Traced:
        program = self.value.program
        anchor, value = program.constant(0, "int"), _guarded("new_*", lower, program, data)
        dtype = _as_dtype(dtype or self.dtype)
        return Traced(_guarded("new_*", constant_like, anchor, value, dtype))

    def new_full(self, size: Sequence[int], fill_value: Any, **options: Any) -> Traced:
        if size not in ((), []):
            raise unsupported("new_*", f"the size must be (), got {size}")
        return self.new_tensor(fill_value, **options)

    def new_zeros(self, size: Sequence[int], **options: Any) -> Traced:
        return self.new_full(size, 0, **options)

    def new_ones(self, size: Sequence[int], **options: Any) -> Traced:
        return self.new_full(size, 1, **options)

    def __bool__(self) -> NoReturn:
        raise unsupported(
            "a branch on a traced value (if, and, or, not, a < b < c, min(), max())",
            f"{_NO_VALUE}. Use torch.where, &, |, ~, torch.minimum or torch.maximum",
        )

    def __index__(self) -> NoReturn:
        raise _as_python_index()

    def __float__(self) -> NoReturn:
        raise unsupported(
            "a conversion to a Python number (int(), float(), round(), .item(), math.*)",
            f"{_NO_VALUE}. Use .long(), .float() or torch's function of the same name",
        )

    def __round__(self, digits: int | None = None) -> NoReturn:
        self.__float__()

    __int__ = __trunc__ = item = tolist = __float__

    def __hash__(self) -> NoReturn:
        raise unsupported(
            "a traced value as a key of a dict or set",
            f"{_NO_VALUE}. Put the values in a tensor and index that, or compare with ==",
        )

    def __len__(self) -> NoReturn:
        # torch asks this of every index, so the error must be cheap. With a length, it would take a
        # traced row for a tuple of indices.
        raise UnlocatedError(
            "flex_attention: cannot trace len(), torch.tensor() or torch.as_tensor() of a traced "
            "value: it acts as a tensor already. Use .size(0) or .to(dtype)"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("NumPy", "use torch's functions, and torch.from_numpy for a table")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise unsupported("an assignment to an element", "use torch.where")


class _UnknownAttributeError(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def _as_python_index() -> TraceError:
    return unsupported(
        "a traced value as a Python index (of a list, in a slice or in range())",
        f"{_NO_VALUE}. Put the values in a tensor and index that",
    )


def lower(program: Program, argument: Any) -> Any:
    """An argument as operations take it: a `Value` for a tensor, and plain Python otherwise."""
    if type(argument) is Traced:
        value = argument.value
        if value.program is not program:
            raise TypeError("an operand was kept from an earlier call of the modification")
        return value
    if type(argument) in (int, float, bool):
        return argument
    if isinstance(argument, Tensor):
        return capture(program, argument)
    if type(argument) in _SYMBOLIC_DTYPES:
        return SymbolicNumber(program, argument, _SYMBOLIC_DTYPES[type(argument)])
    if isinstance(argument, numbers.Integral):
        return lower(program, int(argument))
    if isinstance(argument, numbers.Real):
        return lower(program, float(argument))
    return _as_dtype(argument)


def _as_dtype(argument: Any) -> Any:
    """torch takes `int`, `float` and `bool` wherever it takes a dtype."""
    return _PYTHON_DTYPES.get(argument, argument) if isinstance(argument, type) else argument


def _as_device(name: str | torch.device) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise unsupported(".to", f"a string must name a device, got {name!r}") from None


def _guarded(name: str, function: Callable[..., _Result], *args: Any) -> _Result:
    """Adds the operation's name and the user's line to the complaints of `function`."""
    try:
        return function(*args)
    except TraceError:
        raise
    except TypeError as error:
        raise unsupported(name, str(error)) from None
    except IndexError as error:
        raise IndexError(located(f"flex_attention: {error}")) from None


def _program_of(arguments: Sequence[Any]) -> Program:
    for argument in arguments:
        if type(argument) is Traced:
            return argument.value.program
    raise TypeError("a traced value cannot be part of a list")


def _require_no_gradient(program: Program, operands: Sequence[Any]) -> None:
    """The derivative comes from the trace, so it would ignore a custom one."""
    for operand in map(first_element, operands):
        sources = program.gradient_sources(operand) if isinstance(operand, Expr) else set()
        program.used_without_grad |= sources
        if "score" in sources:
            raise TypeError(
                "the score cannot pass through an autograd.Function or torch.no_grad(). Use "
                ".detach(), as in x + (f(x) - x).detach() for a straight-through gradient"
            )


def _evaluate(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value:
    operation = ELEMENTWISE.get(name)
    if operation is None and name not in SHAPE_CHANGING:
        raise TypeError(_NOT_IN_THE_TABLE)
    arguments = (*args, *kwargs.values()) if kwargs else args
    program = _program_of(arguments)
    operands = [lower(program, argument) for argument in arguments]
    if program.grad_enabled and not torch.is_grad_enabled() and name != "detach":
        _require_no_gradient(program, operands)
    if operation is not None and not kwargs:
        return elementwise(operation, operands)

    def with_keywords(*values: Any) -> Any:
        keywords = dict(zip(kwargs, values[len(args) :], strict=True))
        return (operation or SHAPE_CHANGING[name])(*values[: len(args)], **keywords)

    return elementwise(with_keywords, operands) if operation else with_keywords(*operands)


def _apply(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    value = _evaluate(name, args, kwargs)
    operand, effects = args[0] if args else kwargs.get("input"), value.program.effects
    if isinstance(operand, Tensor) and operand is effects.assignee:
        effects.supersede(operand)
        if can_store(value.dtype, operand.dtype):
            value = converted(value, operand.dtype)
    return _wrapped(name, value, operand)


def _wrapped(name: str, value: Value, operand: Any) -> Traced:
    """The result of an operation, which may be its first operand or a view of that."""
    if name == "positive" and type(operand) is Traced:
        return operand
    result = Traced(value)
    if name in _VIEWS and type(operand) is Traced:
        link(result, operand, _VIEWS[name])
    return result


def _update(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    value, target = _evaluate(name, args, kwargs), args[0]
    if not isinstance(target, Traced):
        # If this is `tensor += x`, Python goes on to `tensor = tensor + x`, which `_apply` takes.
        value.program.effects.assignee = target
        raise TypeError("a modification cannot change a captured tensor. Use the out-of-place form")
    if not can_store(value.dtype, target.dtype):
        raise TypeError(f"its {value.dtype} result cannot be stored in place in {target.dtype}")
    if shape_of(value) != shape_of(target.value):
        raise TypeError(f"its result of shape {shape_of(value)} cannot be stored in place")
    if name == "detach":  # No memory is written, so no other value changes.
        target.value = value
    else:
        store(target, converted(value, target.dtype))
    return target


def _call_custom(name: str, args: Sequence[Any]) -> Traced:
    known = _CUSTOM_OPERATORS.get(name.removesuffix(".default"))
    if known is None:
        raise unsupported(name, _NOT_IN_THE_TABLE)
    with torch.enable_grad():  # The autograd.Function around it supplies that same derivative.
        return _call(known, args, {})


def _replayed(name: str, args: Sequence[Any]) -> Expr | None:
    """Repeats what an operation on single values and numbers wrote the last time.

    The nodes depend only on the key made here, and working them out is most of a trace's time. All
    other operands, and errors, are left to `_evaluate`.
    """
    if name in DIVISIONS and type(args[-1]) is Traced:  # The key would not show a divisor of zero.
        return None
    program = None
    key: list[Any] = [name, torch.get_default_dtype()]
    for argument in args:
        kind = type(argument)
        if kind is Traced:
            value = argument.value
            if type(value) is not Expr or (program or value.program) is not value.program:
                return None
            program = value.program
            key += value.node, value.dtype
        elif kind is int or (kind is float and argument):  # A key cannot tell 0.0 from -0.0.
            key += argument, kind
        else:
            return None
    if program is None or (program.grad_enabled and not torch.is_grad_enabled()):
        return None
    nodes = program.nodes
    first, known = len(nodes), _STEPS.get(place := (len(nodes), *key))
    if known is None:
        try:
            result = ELEMENTWISE[name](*[lower(program, argument) for argument in args])
        except TypeError:
            return None
        if len(_STEPS) >= _REMEMBERED_STEPS:
            _STEPS.clear()
        _STEPS[place] = nodes[first:], result.node, result.kind, result.dtype
        return result
    written, node, result_kind, dtype = known
    nodes += written
    return Expr(program, node, result_kind, dtype)


def _call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    if not kwargs and name in ELEMENTWISE and (value := _replayed(name, args)) is not None:
        return _wrapped(name, value, args[0])
    if name[-1] != "_" or name[-2] == "_":
        return _guarded(name, _apply, name, args, kwargs)
    return _guarded(name, _update, name[:-1], args, kwargs)


def _index(source: Tensor | Traced, index: Any) -> Traced:
    indices = index if isinstance(index, tuple) else (index,)
    if type(source) is not Traced and (element := _element(source, indices)) is not None:
        return Traced(element)
    return _guarded("indexing", _subscript, source, indices)


def _element(tensor: Any, indices: tuple[Any, ...]) -> Expr | None:
    """The load, if there is a single int64 for each dimension. That needs no view."""
    positions: list[Expr] = []
    for index in indices:
        position = index.value if type(index) is Traced else None
        if type(position) is not Expr or position.dtype is not torch.int64:
            return None
        positions.append(position)
        if position.program is not positions[0].program:
            return None
    if not positions or len(positions) != tensor.ndim or tensor.dtype not in KIND:
        return None
    program = positions[0].program
    program.effects.read(tensor)
    return program.load(tensor, positions)


def _subscript(source: Tensor | Traced, indices: tuple[Any, ...]) -> Traced:
    for part in indices:
        if type(part) is slice and Traced in map(type, (part.start, part.stop, part.step)):
            raise _as_python_index()
    program = _program_of((*indices, source))
    positions = [lower(program, index) for index in indices]
    result = Traced(subscript(lower(program, source), positions))
    if type(source) is Traced and not any(isinstance(x, Tensor | Traced) for x in indices):
        link(result, source, Indexed(positions))
    return result


def _binary_method(name: str) -> Callable[[Any, Any], Traced]:
    """`_call`, with `_replayed` written out for two operands, which most operations have."""

    def method(self: Any, other: Any) -> Traced:
        if type(self) is Traced and type(a := self.value) is Expr:
            program, kind, known = a.program, type(other), None
            nodes, default = program.nodes, torch.get_default_dtype()
            if kind is Traced:
                if type(b := other.value) is Expr and b.program is program:
                    known = _STEPS.get(
                        (len(nodes), name, default, a.node, a.dtype, b.node, b.dtype)
                    )
            elif kind is int or kind is float:
                known = _STEPS.get((len(nodes), name, default, a.node, a.dtype, other, kind))
            if known is not None and program.grad_enabled is torch.is_grad_enabled():
                written, node, result_kind, dtype = known
                nodes += written
                return Traced(Expr(program, node, result_kind, dtype))
        return _call(name, (self, other), {})

    return method


def _operator_methods() -> dict[str, Callable[..., Traced]]:
    def forward(name: str) -> Callable[..., Traced]:
        return lambda *operands: _call(name, operands, {})

    def reflected(name: str) -> Callable[..., Traced]:
        return lambda self, other: _call(name, (other, self), {})

    methods = {f"__{operator}__": forward(name) for operator, name in _UNARY_OPERATORS.items()}
    methods |= {f"__{name}__": _binary_method(name) for name in _COMPARISONS}
    for operator, name in _ARITHMETIC_OPERATORS.items():
        methods[f"__{operator}__"] = _binary_method(name)
        methods[f"__r{operator}__"] = reflected(name)
        methods[f"__i{operator}__"] = forward(f"{name}_")
    del methods["__imatmul__"]  # As on tensors, `a @= b` makes a new value.
    return methods


_OPERATOR_METHODS = _operator_methods()
for _name, _method in _OPERATOR_METHODS.items():
    setattr(Traced, _name, _method)
