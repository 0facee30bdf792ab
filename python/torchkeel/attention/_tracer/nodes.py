"""The nodes of a traced graph, and their text. See docs/internals/attention-compiler.md."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

Number = bool | int | float


class Node:
    """One operation on earlier nodes. It never changes, so many graphs may share it."""

    __slots__ = ("kind", "line", "operands", "operation", "value")

    def __init__(
        self, operation: str, kind: str, operands: Sequence[int] = (), value: Number | None = None
    ) -> None:
        self.operation = operation
        self.kind = kind
        self.operands = operands
        self.value = value  # That of a constant, the number of a load's capture, or a row's length.
        line = f"{operation} {kind}" if value is None else f"{operation} {kind} {value}"
        for operand in operands:
            line = f"{line} {operand}"
        self.line = line

    @property
    def capture(self) -> int:
        assert isinstance(self.value, int)
        return self.value


class Graph(NamedTuple):
    nodes: list[Node]
    score: int
    mask: int

    def text(self) -> str:
        # Inductor copies a string argument into a comment, where a line break would become code.
        return ";".join([node.line for node in self.nodes]) + f";return {self.score} {self.mask}"


@functools.lru_cache(maxsize=256)
def reads_leaf(text: str, leaf: str) -> bool:
    """Whether any node of a program has `leaf`, such as "batch", as an operand."""
    lines = [line.split() for line in text.split(";")]
    if [leaf, "int"] not in lines:
        return False
    place = str(lines.index([leaf, "int"]))
    starts = {"const": 3, "element": 3, "load": 3, "size": 4}  # After their other arguments.
    return any(place in words[starts.get(words[0], 2) :] for words in lines)
