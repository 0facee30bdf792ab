"""The graph of one trace as it grows, and the expressions that add to it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .effects import Effects
from .nodes import Node, Number

# The program's type for each dtype, and the dtype that holds every value of a type.
KIND = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), "int"),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), "float"),
    torch.float64: "double",
}
WIDEST = {"bool": torch.bool, "int": torch.int64, "float": torch.float32, "double": torch.float64}
REALS = "float", "double"

# From these magnitudes on, a double rounds to a float32 infinity or zero.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_FLOAT32_UNDERFLOW = 2.0**-150

_LEAVES = [Node("score", "float"), *[Node(x, "int") for x in ("batch", "head", "query", "key")]]


@functools.lru_cache(maxsize=1024)  # Writing its line takes longer than finding it.
def _load(kind: str, capture: int, *indices: int) -> Node:
    return Node("load", kind, indices, capture)


class Program:
    """The nodes and the captured tensors of one trace."""

    __slots__ = (
        "captures",
        "device",
        "effects",
        "grad_enabled",
        "nodes",
        "reads_sizes",
        "used_without_grad",
    )

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.grad_enabled = torch.is_grad_enabled()
        self.nodes = _LEAVES.copy()
        self.captures: list[Tensor] = []
        self.effects = Effects()
        self.reads_sizes = False  # Those of a capture.
        self.used_without_grad: set[int | str] = set()  # As `gradient_sources` names them.

    def leaves(self) -> tuple[Expr, ...]:
        """The nodes that every program starts with: (score, b, h, q, k)."""
        return (
            Expr(self, 0, "float", torch.float32),
            Expr(self, 1, "int", torch.int64),
            Expr(self, 2, "int", torch.int64),
            Expr(self, 3, "int", torch.int64),
            Expr(self, 4, "int", torch.int64),
        )

    def emit(self, node: Node) -> Expr:
        self.nodes.append(node)
        return Expr(self, len(self.nodes) - 1, node.kind, WIDEST[node.kind])

    def constant(self, value: Number, kind: str) -> Expr:
        if kind == "float":
            value = float(value)
            if abs(value) >= _FLOAT32_OVERFLOW:
                value = math.copysign(math.inf, value)
            elif abs(value) <= _FLOAT32_UNDERFLOW:
                value = math.copysign(0.0, value)
        elif kind == "double":
            value = float(value)
        elif kind == "bool":
            value = int(bool(value))
        elif -(2**63) <= value < 2**64:
            value = (int(value) + 2**63) % 2**64 - 2**63
        else:
            raise TypeError(f"an integer must fit in 64 bits, got {value}")
        return self.emit(Node("const", kind, (), value))

    def load(self, tensor: Tensor, indices: Sequence[Expr]) -> Expr:
        kind = KIND[dtype := tensor.dtype]
        number = self._capture(tensor)
        if tensor.requires_grad and not torch.is_grad_enabled():
            self.used_without_grad.add(number)
        self.nodes.append(_load(kind, number, *[index.node for index in indices]))
        return Expr(self, len(self.nodes) - 1, kind, dtype)

    def known_value(self, value: Expr) -> Number | None:
        """That of a constant or of a 0-dim CPU tensor, which the host can read without waiting."""
        node = self.nodes[value.node]
        if node.operation == "load" and not node.operands:
            return self.effects.value_on_host(self.captures[node.capture])
        return node.value if node.operation == "const" else None

    def gradient_sources(self, root: Expr) -> set[int | str]:
        """What `root` has a derivative by: "score", and the numbers of captures."""
        reached = {root.node}
        sources: set[int | str] = set()
        for place in range(root.node, -1, -1):
            node = self.nodes[place]
            if place not in reached or node.kind not in REALS or node.operation == "detach":
                continue
            if node.operation == "score":
                sources.add("score")
            elif node.operation == "load":
                sources.add(node.capture)
            else:
                reached.update(node.operands)
        return sources

    def needs_gradient(self, value: Expr) -> bool:
        sources = self.gradient_sources(value)
        return any(isinstance(x, str) or self.captures[x].requires_grad for x in sources)

    def _capture(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.captures):
            if known is tensor:
                return number
        self.captures.append(tensor)
        return len(self.captures) - 1


class Expr:
    """One node of a program, and the dtype that torch would give its value.

    Its methods are the compiler's primitives. They promote nothing: an operand is an `Expr` of the
    same kind or a Python number, and the result has the kind's widest dtype.
    """

    __slots__ = ("dtype", "kind", "node", "program")

    def __init__(self, program: Program, node: int, kind: str, dtype: torch.dtype) -> None:
        self.program = program
        self.node = node
        self.kind = kind
        self.dtype = dtype

    @property
    def is_real(self) -> bool:
        return self.kind in REALS

    def lift(self, value: Expr | Number) -> Expr:
        return value if isinstance(value, Expr) else self.program.constant(value, self.kind)

    def labelled(self, dtype: torch.dtype) -> Expr:
        """The same node as a `dtype`, which the caller knows to hold its value."""
        return self if dtype is self.dtype else Expr(self.program, self.node, self.kind, dtype)

    def unary(self, operation: str, kind: str = "") -> Expr:
        return self.program.emit(Node(operation, kind or self.kind, (self.node,)))

    def binary(self, operation: str, other: Expr | Number, kind: str = "") -> Expr:
        node = other.node if type(other) is Expr else self.lift(other).node
        return self.program.emit(Node(operation, kind or self.kind, (self.node, node)))

    def select(self, then: Expr | Number, otherwise: Expr | Number) -> Expr:
        """Two numbers give a float."""
        if not isinstance(then, Expr):
            kind = otherwise.kind if isinstance(otherwise, Expr) else "float"
            then = self.program.constant(then, kind)
        operands = self.node, then.node, then.lift(otherwise).node
        return self.program.emit(Node("select", then.kind, operands))

    def equals(self, other: Expr | Number) -> Expr:
        return self.binary("equal", other, "bool")

    def differs(self, other: Expr | Number) -> Expr:
        return self.binary("not_equal", other, "bool")

    def __lt__(self, other: Expr | Number) -> Expr:
        return self.binary("less", other, "bool")

    def __le__(self, other: Expr | Number) -> Expr:
        return self.binary("less_equal", other, "bool")

    def __gt__(self, other: Expr | Number) -> Expr:
        return self.lift(other) < self

    def __ge__(self, other: Expr | Number) -> Expr:
        return self.lift(other) <= self

    def __neg__(self) -> Expr:
        return self.unary("neg")

    def __abs__(self) -> Expr:
        return self.unary("abs")

    def __invert__(self) -> Expr:
        return self.unary("not")

    def __add__(self, other: Expr | Number) -> Expr:
        return self.binary("add", other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return self.binary("sub", other)

    def __rsub__(self, other: Number) -> Expr:
        return self.lift(other) - self

    def __mul__(self, other: Expr | Number) -> Expr:
        return self.binary("mul", other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return self.binary("div", other)

    def __rtruediv__(self, other: Number) -> Expr:
        return self.lift(other) / self

    def __and__(self, other: Expr | Number) -> Expr:
        return self.binary("and", other)

    def __or__(self, other: Expr | Number) -> Expr:
        return self.binary("or", other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return self.binary("xor", other)

    __radd__ = __add__
    __rmul__ = __mul__


class SymbolicNumber(Expr):
    """A Python number that torch.compile keeps symbolic. It promotes as a number does."""

    __slots__ = ("number",)

    def __init__(self, program: Program, number: Any, dtype: torch.dtype) -> None:
        # Reading it from memory saves torch.compile a recompile for each value.
        if dtype.is_floating_point:  # A float stays symbolic only as an operand of arithmetic.
            scalar = torch.ones((), dtype=dtype, device=program.device).mul(number)
        else:
            scalar = torch.scalar_tensor(number, dtype=dtype, device=program.device)
        super().__init__(program, program.load(scalar, ()).node, KIND[dtype], dtype)
        self.number = number


Operand = Expr | Number
