"""Turns the Python numbers of a modification into arguments of its kernel, if they keep changing.

Constants make the fastest kernel, but each value is another program. So the traces of one function
that differ only in their numbers form a family. Its first few variants keep their constants, as the
windows of a model's layers should. Later ones load the changing numbers from a tensor.

A trace runs as the first variant that fits it, and no variant is ever changed or dropped. So equal
traces get equal captures whatever was called in between, which activation checkpointing relies on.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import Graph, Node, Number
from .program import WIDEST

_FEW = 4  # Variants that keep all their constants, and values of an int that count as settings.
_MANY = 8  # From so many variants on, each number that has ever changed is loaded.
_MOST_FAMILIES = 4096
# Ints that start below this are taken for lengths or positions, which will stay within int32.
_SMALL = 2**24
_LARGEST_FLOAT = torch.finfo(torch.float32).max

Numbers = dict[int, Any]  # The value of each constant that could be loaded, by its node.
LoadedNumbers = Callable[[torch.device], list[Tensor]]  # Makes the captures that hold them.


class _Variant:
    """A graph with some of its numbers loaded, from one more capture for each of their kinds."""

    def __init__(self, graph: Graph, numbers: Numbers, loaded: set[int], captures: int) -> None:
        # Unlike their values, their lines tell 0.0 from -0.0.
        self._fixed = [(node, graph.nodes[node].line) for node in numbers if node not in loaded]
        self._groups: dict[str, list[int]] = {}
        for node in sorted(loaded):
            self._groups.setdefault(graph.nodes[node].kind, []).append(node)
        self._is_wide = self._largest_int(numbers) >= _SMALL
        self.text = _with_loads(graph, list(self._groups.values()), captures).text()

    def fits(self, graph: Graph, numbers: Numbers) -> bool:
        if not self._is_wide and self._largest_int(numbers) >= 2**31:
            return False
        return all(graph.nodes[node].line == line for node, line in self._fixed)

    def captures(self, numbers: Numbers, device: torch.device) -> list[Tensor]:
        dtypes = WIDEST if self._is_wide else WIDEST | {"int": torch.int32}
        return [
            _tensor_of([numbers[node] for node in nodes], dtypes[kind], device)
            for kind, nodes in self._groups.items()
        ]

    def _largest_int(self, numbers: Numbers) -> int:
        return max([abs(numbers[node]) for node in self._groups.get("int", ())], default=0)


class _Family:
    def __init__(self) -> None:
        self._variants: list[_Variant] = []
        self._history: list[Numbers] = []  # The numbers that each variant was made for.

    def variant(self, graph: Graph, numbers: Numbers, captures: int) -> _Variant:
        for variant in self._variants:
            if variant.fits(graph, numbers):
                return variant
        self._history.append(numbers)
        loaded = {node for node in numbers if self._keeps_changing(node)}
        self._variants.append(_Variant(graph, numbers, loaded, captures))
        return self._variants[-1]

    def _keeps_changing(self, node: int) -> bool:
        if len(self._variants) < _FEW:
            return False
        values = {numbers[node] for numbers in self._history}
        # Tiles are fitted to constant ints, while a constant float saves only a load.
        is_worth_keeping = type(self._history[0][node]) is int and len(self._variants) < _MANY
        return len(values) > (_FEW if is_worth_keeping else 1)


_lock = threading.Lock()
_families: dict[tuple[Any, ...], _Family] = {}
_kept_constant: set[tuple[Any, str]] = set()  # The traces that run as they are need no search.


def generalised(
    mods: Sequence[Any], graph: Graph, captures: int
) -> tuple[str, LoadedNumbers | None]:
    """The program to run for the `graph` that `mods` gave, and its further captures."""
    text = graph.text()
    if "const int" not in text and "const float" not in text and "const double" not in text:
        return text, None
    functions = tuple([getattr(mod, "__code__", None) or type(mod) for mod in mods])
    if (functions, text) in _kept_constant:
        return text, None
    numbers = {place: node.value for place, node in enumerate(graph.nodes) if _is_number(node)}
    shape = [node.kind if place in numbers else node.line for place, node in enumerate(graph.nodes)]
    key = functions, graph.score, graph.mask, *shape
    with _lock:
        if key not in _families and len(_families) >= _MOST_FAMILIES:
            # With no history to go by, this is the one choice that costs few compiles.
            variant = _Variant(graph, numbers, set(numbers), captures)
        else:
            variant = _families.setdefault(key, _Family()).variant(graph, numbers, captures)
            if variant.text == text:
                _kept_constant.add((functions, text))
    return variant.text, None if variant.text == text else functools.partial(
        variant.captures, numbers
    )


def _is_number(node: Node) -> bool:
    """An infinity stays a constant, since the compiler finds masks by it."""
    return node.operation == "const" and node.kind != "bool" and math.isfinite(node.value or 0)


def _with_loads(graph: Graph, groups: list[list[int]], first_capture: int) -> Graph:
    """Replaces the constants of each group with the elements of one capture."""
    # The positions come first, so every other node moves down by as many places.
    shift = max(map(len, groups), default=0)
    nodes = [Node("const", "int", value=position) for position in range(shift)]
    for node in graph.nodes:
        operands = [operand + shift for operand in node.operands]
        nodes.append(Node(node.operation, node.kind, operands, node.value))
    for capture, group in enumerate(groups, start=first_capture):
        for position, place in enumerate(group):
            nodes[place + shift] = Node("load", graph.nodes[place].kind, [position], capture)
    return Graph(nodes, graph.score + shift, graph.mask + shift)


def _tensor_of(values: Sequence[Number], dtype: torch.dtype, device: torch.device) -> Tensor:
    if len(values) == 1:
        value = values[0]
        if dtype is torch.float32:  # A fill refuses the doubles that merely round to the largest.
            value = min(max(value, -_LARGEST_FLOAT), _LARGEST_FLOAT)
        return torch.full((1,), value, dtype=dtype, device=device)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A captured copy would read host memory that is gone by the time of the replay.
        return torch.cat([_tensor_of([value], dtype, device) for value in values])
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
