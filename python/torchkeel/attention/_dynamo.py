"""Tracing under torch.compile, in two stages.

Dynamo alone can tell which tensors and numbers a closure reads, and guard on them. So it runs the
modifications first, on placeholder tensors, and their operations become part of its graph:

    _leaves -> the user's operations -> _finish

When that graph is run or retraced, `_leaves` returns the tracer's stand-ins in place of tensors.
They flow through the same operations, and `_finish` turns them into one operator call. None of the
user's operations on traced values is left for the compiler's back end.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from torchkeel._internals import dynamo_hooks, is_fake

from ._eager import OPERATORS, call_eagerly
from ._tracer import Mods, Traced, finish, inside, leaves
from ._tracer.effects import RANDOM_NUMBERS, is_idle_dropout

# Not a valid program, so it cannot be run by mistake.
_SHAPES_ONLY = "placeholder"

# Dynamo's graph holds torch's functions, which lack the tag that marks their operators as random.
_RANDOM = frozenset(
    """
    rand rand_like randn randn_like randint randint_like randperm bernoulli binomial multinomial
    normal poisson gumbel_softmax rrelu _standard_gamma _sample_dirichlet bernoulli_ cauchy_
    exponential_ geometric_ log_normal_ normal_ random_ uniform_ dropout dropout_ dropout1d
    dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout
    """.split()  # noqa: SIM905
)

_call_eagerly = torch.compiler.disable(call_eagerly)  # type: ignore[no-untyped-call]
_comptime, _allowing_side_effects = dynamo_hooks()
torch.compiler.allow_in_graph(inside)  # type: ignore[no-untyped-call]


def call_traced(
    name: str, mods: Mods, device: torch.device, arguments: tuple[Any, ...], caller: str
) -> Any:
    if not torch.compiler.is_dynamo_compiling() or _comptime is None:
        return _call_eagerly(name, mods, device, arguments, caller)
    # Dynamo cannot resume inside a loop. A graph break in a modification therefore makes it give up
    # this frame and take the branch above, instead of parting `_leaves` from `_finish`.
    for _ in range(1):
        placeholders = _leaves(torch.empty((), dtype=torch.float32, device=device))
        # Inside a checkpoint, Dynamo would take entering a mode for a lasting side effect.
        score, mask, extra_mask = _allowing_side_effects(_run, mods, placeholders)
        _comptime(_refuse_random_numbers)
        result = _finish(name, placeholders[0], score, mask, extra_mask, *arguments)
    return result


def _run(mods: Mods, placeholders: Sequence[Tensor]) -> tuple[Any, Any, Any]:
    def run(mod: Callable[..., Any], arguments: Sequence[Tensor]) -> Any:
        return mod(*[argument.clone() for argument in arguments])  # It may change them in place.

    with _IndexWithoutReading():
        return (
            placeholders[0] if mods.score is None else run(mods.score, placeholders),
            True if mods.mask is None else run(mods.mask, placeholders[1:]),
            True if mods.extra_mask is None else run(mods.extra_mask, placeholders[1:]),
        )


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _leaves(score: Tensor) -> tuple[Any, ...]:
    if is_fake(score) and get_proxy_mode() is None:
        # Nothing is computed or recorded: Dynamo is finding shapes and dtypes.
        # Without grad, it would drop the backward of an autograd.Function that we must refuse.
        indices = [score.new_empty((), dtype=torch.int64) for _ in "bhqk"]
        return score.clone().requires_grad_(torch.is_grad_enabled()), *indices
    return tuple(leaves(score.device))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _finish(name: str, leaf: Any, score: Any, mask: Any, extra_mask: Any, *rest: Any) -> Any:
    if type(leaf) is Traced:
        graph, captures = finish(leaf.value.program, score, mask, extra_mask)
        return OPERATORS[name](graph.text(), captures, *rest)
    # Dynamo must see that the results require grad even if only a capture does.
    return OPERATORS[name](_SHAPES_ONLY, [score] if _trains_a_capture(score, leaf) else [], *rest)


def _trains_a_capture(score: Any, leaf: Tensor) -> bool:
    """Whether the gradient of `score` reaches any tensor but the placeholder `leaf`."""
    if not isinstance(score, Tensor) or not score.requires_grad or not leaf.requires_grad:
        return False
    pending, seen = [get_gradient_edge(score).node], {get_gradient_edge(leaf).node}
    while pending:
        if (node := pending.pop()) not in seen:
            if not node.next_functions:
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions if following]
    return False


def _refuse_random_numbers(context: Any) -> None:
    """Looks through the modifications' part of the graph. An eager trace then gives the error."""
    for node in reversed(context.graph().nodes):
        if node.target is _leaves:
            return
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if name in _RANDOM and not is_idle_dropout(name, node.args, node.kwargs):
            context.graph_break(f"flex_attention: cannot trace {name}: {RANDOM_NUMBERS}")


class _IndexWithoutReading(TorchFunctionMode):
    """torch reads a 0-dim index as a Python number, which a placeholder does not have."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # torch.compile passes the first, and torch.export the second.
        if function is Tensor.__getitem__ or function is operator.getitem:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, Tensor) for index in indices):
                return _subscript(args[0], *indices)
        return function(*args, **(kwargs or {}))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _subscript(source: Any, *indices: Any) -> Any:
    if any(type(operand) is Traced for operand in (source, *indices)):
        return source[indices]
    # Select with each 0-dim index through a tensor of one element, and leave the rest to torch.
    rest: list[Any] = []
    for position, index in enumerate(indices):
        if isinstance(index, Tensor) and index.dim() == 0:
            dim = _dimension(indices, position, source.dim())
            source = source[(slice(None),) * dim + (index.long().reshape(1),)]
            index = 0
        rest.append(index)
    return source[tuple(rest)]


def _dimension(indices: Sequence[Any], position: int, rank: int) -> int:
    """The dimension that `indices[position]` applies to."""
    if any(index is Ellipsis for index in indices[:position]):
        return rank - sum(index is not None for index in indices[position:])
    return sum(index is not None for index in indices[:position])
