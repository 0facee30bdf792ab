"""Turns the Python numbers of a modification into arguments of its kernel, once one changes.

Constants make the fastest kernel, but each value is another program. So the traces of one function
that differ only in their numbers form a family. Its first member keeps its constants, and all the
others share one program that loads them from a tensor.
"""

import functools
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from .program import Number

# An infinity stays a constant, since the compiler finds masks by it.
_NUMBER = re.compile(r"const (int|float) (-?\d[^;]*)")
_REMEMBERED = 1024  # As many as C++ keeps programs.
# Ints that start below this are taken for lengths or positions, which will stay within int32.
_SMALL = 2**24
_LARGEST_FLOAT = torch.finfo(torch.float32).max


class _Family:
    """Its numbers are counted in the order of their lines."""

    def __init__(self, text: str, kinds: list[str], values: list[str]) -> None:
        self.first_text = text
        self.kinds = kinds
        self.first_values = values
        self.loaded: dict[str, list[int]] = {}  # By kind: the numbers that its tensor holds.
        self.fixed = list(range(len(values)))
        self.shared_text = text
        self.int_dtype = torch.int32

    def load(self, numbers: set[int], captures: int) -> None:
        """Adds to the numbers that the shared program loads, from captures after the others."""
        self.fixed = [number for number in self.fixed if number not in numbers]
        loaded = sorted(set(range(len(self.kinds))).difference(self.fixed))
        kinds = sorted({self.kinds[number] for number in loaded})
        self.loaded = {kind: [n for n in loaded if self.kinds[n] == kind] for kind in kinds}
        places = {
            number: (captures + capture, position)
            for capture, group in enumerate(self.loaded.values())
            for position, number in enumerate(group)
        }
        self.shared_text = _with_loads(self.first_text, places)


_lock = threading.Lock()
_firsts: set[tuple[Any, ...]] = set()  # The first text of each family, which then needs no parsing.
_families: dict[tuple[Any, ...], _Family] = {}


def generalised(
    mods: Sequence[Any], operands: Sequence[Number], text: str, captures: int, device: torch.device
) -> tuple[str, list[Tensor]]:
    """The program to run for `text`, and its further captures.

    `operands` are the Python numbers that `mods` gave to operations.
    """
    functions = tuple([getattr(mod, "__code__", None) or type(mod) for mod in mods])
    if (functions, text) in _firsts:
        return text, []
    parts = _NUMBER.split(text)
    kinds, values = parts[1::3], parts[2::3]
    key = functions, *parts[::3], *kinds
    with _lock:
        family = _families.get(key)
        if family is None:
            if len(_families) >= _REMEMBERED:
                oldest = next(iter(_families))
                _firsts.discard((oldest[0], _families.pop(oldest).first_text))
            _families[key] = _Family(text, kinds, values)
            _firsts.add((functions, text))
            return text, []
        if changed := {n for n in family.fixed if values[n] != family.first_values[n]}:
            # The other captured numbers may change later, which must not cost another compile.
            captured = set(operands).difference(_literals(mods, set()))
            changed.update(n for n in family.fixed if float(values[n]) in captured)
            family.load(changed, captures)
        ints = [int(values[number]) for number in family.loaded.get("int", ())]
        if max(map(abs, ints), default=0) >= (_SMALL if changed else 2**31):
            family.int_dtype = torch.int64
        text, loaded, int_dtype = family.shared_text, family.loaded, family.int_dtype
    return text, [
        _tensor_of(ints, int_dtype, device)
        if kind == "int"
        else _tensor_of([float(values[number]) for number in numbers], torch.float32, device)
        for kind, numbers in loaded.items()
    ]


def _tensor_of(values: Sequence[Number], dtype: torch.dtype, device: torch.device) -> Tensor:
    if len(values) == 1:
        # A fill refuses the doubles that merely round to the largest float32.
        value = min(max(values[0], -_LARGEST_FLOAT), _LARGEST_FLOAT)
        return torch.full((1,), value, dtype=dtype, device=device)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A captured copy would read host memory that is gone by the time of the replay.
        return torch.cat([_tensor_of([value], dtype, device) for value in values])
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _with_loads(text: str, places: dict[int, tuple[int, int]]) -> str:
    """Replaces each number in `places` with a load from its (capture, position)."""
    # The positions come first, so every other node moves down by as many lines.
    shift = 1 + max(position for _, position in places.values())
    lines = [f"const int {position}" for position in range(shift)]
    number = -1
    for line in text.split(";"):
        words = line.split()
        if _NUMBER.match(line) and (number := number + 1) in places:
            capture, position = places[number]
            line = f"load {words[1]} {capture} {position}"
        elif words[0] not in ("const", "size"):
            first = {"return": 1, "load": 3}.get(words[0], 2)
            line = " ".join([*words[:first], *[str(int(node) + shift) for node in words[first:]]])
        lines.append(line)
    return ";".join(lines)


def _literals(sources: Iterable[Any], seen: set[int]) -> Iterator[Number]:
    """The numbers written in the code of `sources` and of the functions that they refer to."""
    for source in sources:
        if id(source) in seen:
            continue
        seen.add(id(source))
        if isinstance(source, CodeType):
            yield from (value for value in source.co_consts if type(value) in (int, float))
        yield from _literals(_referred_to(source), seen)


def _referred_to(source: Any) -> Iterable[Any]:
    if isinstance(source, FunctionType):
        names = source.__code__.co_names
        cells = [_contents(cell) for cell in source.__closure__ or ()]
        return source.__code__, *cells, *map(source.__globals__.get, names)
    if isinstance(source, CodeType):
        return source.co_consts
    if isinstance(source, MethodType):
        return (source.__func__,)
    if isinstance(source, functools.partial):
        return source.func, *source.args, *source.keywords.values()
    if isinstance(source, torch.nn.Module):
        return (type(source).forward,)
    if isinstance(source, tuple | list):
        return filter(callable, source)
    if callable(source) and not isinstance(source, type):
        return type(source).__call__, *filter(callable, getattr(source, "__dict__", {}).values())
    return ()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None
