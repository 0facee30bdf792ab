"""Describes all that a modification's trace can depend on, without running it.

A fingerprint has the code of each function that the modification can reach, each number that they
read, and the type of each tensor. It holds no tensor, so a new closure over new tensors has the
fingerprint of the last. Whatever is not known to be plain data or a pure function is opaque, and
makes the modification be traced on every call.
"""

import builtins
import functools
import math
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import functions as functions  # Importing it fills the registry.
from .bytecode import GLOBAL, RECEIVER, Read, Summary, is_known_attribute
from .reductions import SHAPE_CHANGING
from .registry import ELEMENTWISE

# Beyond so many entries a trace is the cheaper. It also ends the walk of a cycle.
_LONGEST = 256
_MOST_SUMMARIES = 1024

_ATOMS = frozenset((int, str, type(None), torch.dtype, torch.device))
_SEQUENCES = frozenset((tuple, list, torch.Size))
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_CALLABLES = frozenset((FunctionType, BuiltinFunctionType, type))
_DATA = _ATOMS | _SEQUENCES | _TENSORS | {bool, float, dict, torch.finfo, torch.iinfo}
_BUILTINS = """
    abs all any bool divmod enumerate float int isinstance len list max min pow range reversed round
    sum tuple zip
"""

_Function = TypeVar("_Function")


class OpaqueError(Exception):
    """Something can change without changing the fingerprint."""


def _pure_functions() -> set[Any]:
    names = [*ELEMENTWISE, *SHAPE_CHANGING, "logsigmoid", "finfo", "iinfo"]
    found = [
        vars(module).get(name.removeprefix("special_"))
        for module in (torch, torch.special, torch.nn.functional)
        for name in names
    ]
    found += [*map(vars(builtins).get, _BUILTINS.split()), *vars(math).values()]
    return {function for function in found if type(function) in _CALLABLES}


# Those whose result depends on their arguments alone, and whether they read a tensor's sizes.
_pure: dict[Any, bool] = dict.fromkeys(_pure_functions(), False) | {len: True}
_constant_modules: set[str] = set()
WRAPPERS: set[type] = set()
_summaries: dict[int, Summary] = {}  # By the id of their code, negated for a method.


def register_constant_module(name: str) -> None:
    """Its globals never change, so each of its functions need be looked through only once."""
    _constant_modules.add(name)


def register_pure(function: _Function) -> _Function:
    """Its result depends on its arguments alone, and not on a tensor's sizes."""
    _pure[function] = False
    return function


def register_wrapper(kind: type) -> None:
    """Calling an instance only calls its `function`."""
    WRAPPERS.add(kind)


class Fingerprint:
    __slots__ = ("entries", "is_frozen", "reads_sizes", "tensors")

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries
        self.tensors: list[Tensor] = []
        self.reads_sizes = False
        self.is_frozen = True  # Whether these very objects will always have this fingerprint.

    def add(self, value: Any) -> None:
        """The first entry for a value tells how many follow, so unequal values cannot match."""
        kind, entries = type(value), self.entries
        if kind in _ATOMS:
            entries.append(value)
        elif len(entries) > _LONGEST:
            raise OpaqueError
        elif kind in _CALLABLES:
            reads_sizes = _pure.get(value)
            if reads_sizes is None:
                self._add_function(value)
            else:
                entries.append(value)
                self.reads_sizes |= reads_sizes
        elif kind in WRAPPERS and len(value.__dict__) == 1:
            entries.append((kind,))
            self.is_frozen = False
            self.add(value.function)
        elif kind in _TENSORS:
            for number, known in enumerate(self.tensors):
                if known is value:
                    entries.append((Tensor, number))
                    return
            if value.__dict__ and any(map(is_known_attribute, value.__dict__)):
                raise OpaqueError  # It has an attribute of the user's, named like one of torch's.
            self.tensors.append(value)
            self.is_frozen = False
            entries.append((kind, value.dtype, value.ndim, value.device, value.requires_grad))
        elif kind is functools.partial and not value.__dict__:
            entries.append((kind, len(value.args), *value.keywords))
            self.is_frozen &= not value.keywords
            for part in value.func, *value.args, *value.keywords.values():
                self.add(part)
        elif kind is float:
            entries.append((kind, value.hex()))  # Unlike ==, it tells 0.0 from -0.0 and knows NaN.
        elif kind is bool:
            entries.append((kind, value))
        else:
            self._add_rarer(value)

    def _add_rarer(self, value: Any) -> None:
        kind = type(value)
        if kind in _SEQUENCES or kind is dict:
            self.entries.append((kind, len(value)))
            self.is_frozen &= kind is tuple
            for part in (*value, *value.values()) if kind is dict else value:
                self.add(part)
        elif kind is torch.finfo or kind is torch.iinfo:
            self.entries.append((kind, value.dtype))
        elif kind is MethodType:
            self._add_function(value.__func__, value.__self__)
        elif value is Tensor:
            self.entries.append(value)
        else:
            raise OpaqueError

    def _add_function(self, function: Any, receiver: Any = None) -> None:
        if type(function) is not FunctionType or function.__dict__:
            raise OpaqueError
        if function.__module__ in _constant_modules and not function.__closure__:
            alone = Fingerprint([])
            alone._add_reads(function, None)
            _pure[function] = alone.reads_sizes
            self.add(function)
        else:
            self._add_reads(function, receiver)

    def _add_reads(self, function: Any, receiver: Any) -> None:
        code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
        summary = _summaries.get(place := id(code) if receiver is None else -id(code))
        if summary is None:
            if len(_summaries) >= _MOST_SUMMARIES:
                _summaries.clear()
            summary = _summaries[place] = Summary(code, is_method=receiver is not None)
        if summary.reads is None:
            raise OpaqueError
        self.reads_sizes |= summary.reads_sizes
        self.is_frozen = False
        if defaults or keywords:
            self.entries.append((summary,))
            self.add((defaults, keywords))
        else:
            self.entries.append(summary)
        for source, name, attributes in summary.reads:
            try:
                if source == GLOBAL:
                    names = function.__globals__
                    value = (names if name in names else function.__builtins__)[name]
                else:
                    value = (
                        receiver
                        if source == RECEIVER
                        else function.__closure__[source].cell_contents
                    )
                if attributes:
                    value = self._follow(value, attributes)
            except (KeyError, ValueError, AttributeError):  # It is not bound.
                raise OpaqueError from None
            self.add(value)

    def _follow(self, value: Any, attributes: tuple[str, ...]) -> Any:
        """The last attribute, or the first that is data, whose own entries cover the rest."""
        for count, name in enumerate(attributes):
            if type(value) is ModuleType:
                value = value.__dict__[name]
            elif type(value) not in _DATA:
                value = _stored_attribute(value, name)
            elif all(map(is_known_attribute, attributes[count:])):
                self.entries.append((getattr, count))
                break
            else:
                raise OpaqueError
        return value


_FIELDS = MemberDescriptorType, type(vars(Read)["name"])  # Of slots and of named tuples.
_PLAIN_LOOKUPS: tuple[Callable[..., Any] | None, ...] = (
    object.__getattribute__,
    tuple.__getattribute__,
    SimpleNamespace.__getattribute__,
)


def _stored_attribute(owner: Any, name: str) -> Any:
    """An attribute that no code of the user's computes, as a property would."""
    kind: Any = type(owner)
    if kind.__getattribute__ not in _PLAIN_LOOKUPS:
        raise OpaqueError
    for base in kind.__mro__:
        if name in base.__dict__:
            member = type(base.__dict__[name])
            if member not in _DATA and member not in _FIELDS and member is not FunctionType:
                raise OpaqueError
            break
    if getattr(kind, "__getattr__", None) is torch.nn.Module.__getattr__:
        return getattr(owner, name)
    return kind.__getattribute__(owner, name)
