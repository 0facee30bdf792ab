"""Stand-ins that would share memory if they were tensors, and so share their in-place changes.

A value never changes. An in-place operation gives its target a new one, writes that through to the
target's bases, and has every other view read its base again.
"""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .arrays import (
    Array,
    Generated,
    Value,
    elementwise,
    first_element,
    from_the_start,
    shape_of,
    subscript,
    unsqueeze,
)
from .program import Expr
from .selection import detach


class Relation(ABC):
    """How a view lies in its base."""

    @abstractmethod
    def read(self, base: Value, view: Value) -> Value:
        """The view's value after the base has changed."""

    @abstractmethod
    def write(self, base: Value, view: Value) -> Value:
        """The base's value after the view has changed."""

    @abstractmethod
    def strides(self, base: Value, base_strides: list[int]) -> list[int]: ...


class Variable:
    """A value that can be replaced, with the variables that share its memory."""

    __slots__ = ("__weakref__", "_source", "_views", "value")

    def __init__(self, value: Value) -> None:
        self.value = value
        self._source: tuple[Variable, Relation] | None = None
        self._views: tuple[weakref.ref[Variable], ...] = ()


def link(view: Variable, base: Variable, relation: Relation) -> None:
    view._source = base, relation
    base._views = (*[other for other in base._views if other() is not None], weakref.ref(view))


def store(target: Variable, value: Value, origin: Variable | None = None) -> None:
    """Changes `target` in place, and with it each relative but the change's `origin`."""
    target.value = value
    if target._source is not None and target._source[0] is not origin:
        base, relation = target._source
        store(base, relation.write(base.value, value), target)
    for reference in target._views:
        view = reference()
        if view is not None and view is not origin and view._source is not None:
            store(view, view._source[1].read(value, view.value), target)


def is_contiguous(variable: Variable) -> bool:
    shape = shape_of(variable.value)
    strides = zip(shape, _strides(variable), _dense_strides(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in strides)


def _strides(variable: Variable) -> list[int]:
    if variable._source is None:
        return _dense_strides(shape_of(variable.value))
    base, relation = variable._source
    return relation.strides(base.value, _strides(base))


def _dense_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


class Detached(Relation):
    """Both have the same value, and each keeps its own derivative."""

    def read(self, base: Value, view: Value) -> Value:
        return _revalued(view, base)

    def write(self, base: Value, view: Value) -> Value:
        return _revalued(base, view)

    def strides(self, base: Value, base_strides: list[int]) -> list[int]:
        return base_strides


def _revalued(old: Value, new: Value) -> Value:
    """The value of `new`, with the derivative of `old`."""
    if not old.program.gradient_sources(first_element(old)):
        return elementwise(detach, [new])

    def revalued(old: Expr, new: Expr) -> Expr:
        zero = (abs(old) < math.inf).select(old - detach(old), 0.0)
        return (detach(new) + zero).labelled(old.dtype)

    return elementwise(revalued, [old, new])


class Unsqueezed(Relation):
    def read(self, base: Value, view: Value) -> Value:
        return unsqueeze(base, 0)

    def write(self, base: Value, view: Value) -> Value:
        return subscript(view, [0])

    def strides(self, base: Value, base_strides: list[int]) -> list[int]:
        return [1]


class Indexed(Relation):
    """By ints, slices and `...`. As in FlexAttention, a tensor as an index gives a copy."""

    def __init__(self, indices: Sequence[Any]) -> None:
        self._indices = indices

    def read(self, base: Value, view: Value) -> Value:
        return subscript(base, self._indices)

    def write(self, base: Value, view: Value) -> Value:
        if not isinstance(base, Array):
            return view
        parts = self._parts(base.shape)

        def element(positions: Sequence[Expr]) -> Expr:
            inside, places = base.program.constant(True, "bool"), []
            for position, part, size in zip(positions, parts, base.shape, strict=True):
                if not isinstance(part, range):
                    inside &= position.equals(from_the_start(position.lift(part), size))
                    continue
                place = (position - part.start).binary("floor_div", part.step)
                places.append(place.binary("max", 0).binary("min", len(part) - 1))
                inside &= position.equals(places[-1] * part.step + part.start)
            changed = first_element(subscript(view, places))
            kept = first_element(subscript(base, positions))
            return inside.select(changed, kept).labelled(base.dtype)

        return base if 0 in shape_of(view) else Generated(base, base.shape, element)

    def strides(self, base: Value, base_strides: list[int]) -> list[int]:
        parts = zip(self._parts(shape_of(base)), base_strides, strict=True)
        return [stride * part.step for part, stride in parts if isinstance(part, range)]

    def _parts(self, shape: tuple[int, ...]) -> list[Any]:
        """For each dimension of the base, its index or the range of its slice."""
        given = [index for index in self._indices if index is not Ellipsis]
        gap = next((n for n, index in enumerate(self._indices) if index is Ellipsis), len(given))
        indices = [*given[:gap], *[slice(None)] * (len(shape) - len(given)), *given[gap:]]
        return [
            range(size)[index] if isinstance(index, slice) else index
            for index, size in zip(indices, shape, strict=True)
        ]
