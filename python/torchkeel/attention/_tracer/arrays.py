"""Values that still have dimensions: rows of captured tensors, and elementwise results of them.

An array is never computed. Indexing is pushed down to the captured tensors, and a reduction needs
only an expression for each element, or one for the element of a loop.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .program import KIND, Expr, Program
from .promotion import cast

# Each element costs code in the kernel and time for every pair of tokens.
MAX_UNROLLED = 1024


class Array(ABC):
    """Dimensions are counted from the end, as broadcasting aligns them."""

    program: Program
    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def select(self, dim: int, index: Expr) -> Value: ...

    @abstractmethod
    def narrow(self, dim: int, part: slice) -> Value: ...


Value = Expr | Array


class _View(Array):
    """A captured tensor with an index for some of its dimensions."""

    def __init__(self, program: Program, tensor: Tensor, indices: list[Expr | None]) -> None:
        self.program = program
        self.tensor = tensor
        self.indices = indices
        self.free = [dim for dim, index in enumerate(indices) if index is None]
        self.shape = tuple([tensor.size(dim) for dim in self.free])
        self.dtype = tensor.dtype

    def select(self, dim: int, index: Expr) -> Value:
        indices = self.indices.copy()
        indices[self.free[dim]] = index
        if len(self.free) > 1:
            return _View(self.program, self.tensor, indices)
        return self.program.load(self.tensor, [i for i in indices if i is not None])

    def narrow(self, dim: int, part: slice) -> Value:
        # Slicing the tensor keeps its sizes out of the program.
        tensor = self.tensor[(slice(None),) * self.free[dim] + (part,)]
        return _View(self.program, tensor, self.indices)


class _Mapped(Array):
    """`function` of the operands' elements, broadcast together."""

    def __init__(self, function: Callable[..., Expr], operands: Sequence[Any]) -> None:
        arrays = [operand for operand in operands if isinstance(operand, Array)]
        self.function = function
        self.operands = operands
        self.program = arrays[0].program
        self.shape = _broadcast([array.shape for array in arrays])
        # Evaluating one element also reports a misuse at the line that made it.
        self.dtype = function(*[first_element(operand) for operand in operands]).dtype

    def select(self, dim: int, index: Expr) -> Value:
        def select(operand: Array) -> Value:
            stretched = operand.shape[dim] != self.shape[dim]
            return operand.select(dim, index.lift(0) if stretched else index)

        return self._with_each(dim, select)

    def narrow(self, dim: int, part: slice) -> Value:
        def narrow(operand: Array) -> Value:
            return operand if operand.shape[dim] != self.shape[dim] else operand.narrow(dim, part)

        return self._with_each(dim, narrow)

    def _with_each(self, dim: int, change: Callable[[Array], Value]) -> Value:
        operands = [change(x) if len(shape_of(x)) >= -dim else x for x in self.operands]
        return elementwise(self.function, operands)


class Generated(Array):
    """`element` of each position, in the program and with the dtype of `like`."""

    def __init__(
        self, like: Value, shape: tuple[int, ...], element: Callable[[Sequence[Expr]], Expr]
    ) -> None:
        self.program = like.program
        self.dtype = like.dtype
        self.shape = shape
        self.element = element

    def select(self, dim: int, index: Expr) -> Value:
        axis, position = len(self.shape) + dim, from_the_start(index, self.shape[dim])
        if len(self.shape) == 1:
            return self.element([position])
        shape = (*self.shape[:axis], *self.shape[axis + 1 :])
        return Generated(self, shape, lambda at: self.element([*at[:axis], position, *at[axis:]]))

    def narrow(self, dim: int, part: slice) -> Value:
        axis, span = len(self.shape) + dim, range(self.shape[dim])[part]
        if span.step < 0:
            raise TypeError(f"the step of a slice must be positive, got {span.step}")

        def element(at: Sequence[Expr]) -> Expr:
            return self.element([*at[:axis], at[axis] * span.step + span.start, *at[axis + 1 :]])

        return Generated(self, (*self.shape[:axis], len(span), *self.shape[axis + 1 :]), element)


def from_the_start(index: Expr, size: int) -> Expr:
    """A negative index counts from the end."""
    return (index < 0).select(index + int(size), index)


def unsqueeze(input: Value, dim: int) -> Value:
    if not isinstance(input, Expr) or dim not in (0, -1):
        raise TypeError(f"it only makes a row of one value, got dim={dim} for {shape_of(input)}")
    return Generated(input, (1,), lambda _: input)


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """`torch.broadcast_shapes`, whose first call imports SymPy and takes seconds."""
    sizes: list[int] = []
    for group in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes.append(next((size for size in group if size != 1), 1))
        if any(size not in (1, sizes[-1]) for size in group):
            raise TypeError(f"the shapes must broadcast together, got {shapes}")
    return tuple(reversed(sizes))


def first_element(value: Any) -> Any:
    while isinstance(value, Array):
        value = value.select(-1, value.program.constant(0, "int"))
    return value


def shape_of(value: object) -> tuple[int, ...]:
    return value.shape if isinstance(value, Array) else ()


def capture(program: Program, tensor: Tensor) -> Value:
    if tensor.dtype not in KIND:
        raise TypeError(
            f"a captured tensor must be bool, an integer or a float wider than FP8, "
            f"got {tensor.dtype}"
        )
    program.effects.read(tensor)
    if tensor.dim() > 0:
        program.reads_sizes = True
        return _View(program, tensor, [None] * tensor.dim())
    # `torch.tensor(-inf)` is a common way to write the constant that lets tiles be skipped.
    if tensor.is_floating_point() and program.effects.value_on_host(tensor) == -math.inf:
        return program.constant(-math.inf, KIND[tensor.dtype]).labelled(tensor.dtype)
    return program.load(tensor, ())


def elementwise(function: Callable[..., Expr], operands: Sequence[Any]) -> Value:
    for operand in operands:
        if type(operand) in (_View, _Mapped, Generated):  # isinstance is slow on an ABC.
            return _Mapped(function, operands)
    return function(*operands)


def subscript(value: Value, indices: Sequence[Any]) -> Value:
    """`value[indices]`."""
    if any(isinstance(index, Array) for index in indices):
        return elementwise(lambda *picked: _gathered(subscript(value, picked)), indices)
    rank = len(shape_of(value))
    count = sum(index is not Ellipsis for index in indices)
    if count > rank:
        raise IndexError(f"too many indices: got {count} for shape {shape_of(value)}")
    dim = -rank
    for index in indices:
        if index is Ellipsis:
            dim += rank - count
            continue
        assert isinstance(value, Array)
        if not isinstance(index, slice):
            value = value.select(dim, _position(value, dim, index))
        elif any(bound is not None for bound in (index.start, index.stop, index.step)):
            value = value.narrow(dim, index)
        dim += 1
    return value


def _gathered(value: Value) -> Expr:
    if isinstance(value, Array):
        raise TypeError("with a row as an index, every dimension needs an index")
    return value


def _position(array: Array, dim: int, index: object) -> Expr:
    if isinstance(index, Expr):
        if index.kind != "int" or index.dtype is torch.uint8:
            raise TypeError(f"an index must be a signed integer, got {index.dtype}. Use .long()")
        return index
    if type(index) is not int:
        raise TypeError(f"an index must be an integer, a tensor, a slice or ..., got {index!r}")
    if not -array.shape[dim] <= index < array.shape[dim]:
        raise IndexError(f"index {index} is out of bounds for a size of {array.shape[dim]}")
    return array.program.constant(index, "int")


def elements(value: Value) -> list[Expr]:
    if isinstance(value, Expr):
        return [value]
    if math.prod(value.shape) > MAX_UNROLLED:
        raise TypeError(
            f"it may cover at most {MAX_UNROLLED} elements, got shape {value.shape}. "
            "Compute it before the call and capture the result"
        )
    positions = itertools.product(*[range(size) for size in value.shape])
    return [_gathered(subscript(value, position)) for position in positions]


def element_at(array: Array, place: Expr) -> Expr:
    """The element that is at `place` when the array is flattened."""
    indices = []
    for size in reversed(array.shape[1:]):
        indices.append(place.binary("mod", int(size)))
        place = place.binary("floor_div", int(size))
    return _gathered(subscript(array, [place, *reversed(indices)]))


def converted(value: Value, dtype: torch.dtype) -> Value:
    return elementwise(lambda element: cast(element, dtype), [value])
