"""The operators that torch sees, for one layer and direction: schemas, allocation, fake kernels.

Both start with the arguments of `_LAYER` and end with those of `_LAYOUT`. Sequences are
`[steps, batch, size]`, or `[batch, steps, size]`, or packed, `[rows, size]`. The first and last
states are `[1, batch, size]`. A tensor that is None is zero, or not wanted.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel._library import define, require_one_device
from torchkeel._native import call, kernel

_LAYER = (
    "Tensor input, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? weight_hr, Tensor? h_0, Tensor? c_0, Tensor? h_reset, Tensor? c_reset, "
    "Tensor? resets, str cell, str precision, bool reverse"
)
_LAYOUT = "bool batch_first=False, Tensor? batch_sizes=None"
_BACKWARD = (
    f"{_LAYER}, Tensor output, Tensor? cells, Tensor gates, Tensor? grad_output, "
    f"Tensor? grad_cells, Tensor? grad_h_n, Tensor? grad_c_n, bool[] wanted, {_LAYOUT}"
)
# How many of the layer's arguments have gradients, how many are tensors, and how many there are.
DIFFERENTIABLE, TENSORS, LAYER = 10, 11, 14
# Where `_LAYOUT` starts going forward, and where `wanted` is going backward.
FORWARD, _WANTED = LAYER + 2, LAYER + 7
_GATES = {"LSTM": 4, "GRU": 3}  # A plain cell has one.

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_rnn = kernel("_rnn")
_rnn_stack = kernel("_rnn_stack")
_rnn_backward_into = kernel("_rnn_backward_into")


class Layout(NamedTuple):
    """The order of the sequences' rows."""

    batch_first: bool = False
    batch_sizes: Tensor | None = None  # Of packed sequences, on the CPU.


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The copies last for one call. What is saved for the backward pass is the caller's own."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _fake_forward(*arguments: Any) -> Results:
    require_one_device(arguments[TENSORS], *arguments[:TENSORS])
    input, _, weight_hh, _, _, _, h_0 = arguments[:7]
    cell, _, _, all_states, for_backward = arguments[TENSORS:FORWARD]
    batch_first, batch_sizes = Layout(*arguments[FORWARD:])
    if batch_sizes is None:
        batch = input.shape[0 if batch_first else 1]
    else:
        batch = torch.library.get_ctx().new_dynamic_size() if h_0 is None else h_0.shape[1]
    rows, has_cell, gates = input.shape[:-1], cell == "LSTM", _GATES.get(cell, 1)
    hidden, outputs = weight_hh.shape[0] // gates, weight_hh.shape[1]
    empty = input.new_empty
    return (
        empty(*rows, outputs),
        empty(*rows, hidden) if has_cell and (all_states or for_backward) else None,
        empty(1, batch, outputs) if not all_states else None,
        empty(1, batch, hidden) if has_cell and not all_states else None,
        empty(*rows, hidden * (1 if gates == 1 else 4)) if for_backward else None,
    )


def run_forward(tensors: Sequence[Tensor | None], *options: Any) -> Results:
    results: Results = call(_rnn, *_contiguous(tensors), *options)
    return results


def _dispatched_forward(*arguments: Any) -> Results:
    """The dispatcher leaves out last arguments that have their defaults."""
    layout = Layout(*arguments[FORWARD:])
    return run_forward(arguments[:TENSORS], *arguments[TENSORS:FORWARD], *layout)


def run_stack(
    input: Tensor,
    weights: list[Tensor],
    has_bias: bool,
    rest: Sequence[Tensor | None],
    *options: str | bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Several layers in one call, which no public operator has. `rest` is `h_0, c_0, resets`."""
    results: tuple[Tensor, Tensor, Tensor | None] = call(
        _rnn_stack, input.contiguous(), _contiguous(weights), has_bias, *_contiguous(rest), *options
    )
    return results


def _allocate_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if wanted else None
        for tensor, wanted in zip(arguments[:DIFFERENTIABLE], arguments[_WANTED], strict=True)
    )


def run_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    gradients = _allocate_gradients(*arguments)
    layer = *_contiguous(arguments[:TENSORS]), *arguments[TENSORS:LAYER]
    layout, trace = Layout(*arguments[_WANTED + 1 :]), _contiguous(arguments[LAYER:_WANTED])
    call(_rnn_backward_into, *layer, *layout, *trace, *gradients)
    return gradients


def run_backward_batched(*arguments: Any) -> tuple[Tensor | None, ...]:
    """For upstream gradients that are each a batch, as in a vectorised Jacobian."""
    pairs = zip(_rnn_backward_each(*arguments), arguments[_WANTED], strict=True)
    return tuple(gradient if wanted else None for gradient, wanted in pairs)


def _never_none(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, *rest: tuple(
        input.new_empty(0) if x is None else x for x in function(input, *rest)
    )


rnn = define(
    "rnn",
    f"({_LAYER}, bool all_states, bool for_backward, {_LAYOUT})"
    " -> (Tensor output, Tensor? cells, Tensor? h_n, Tensor? c_n, Tensor? gates)",
    _fake_forward,
    _dispatched_forward,
    torch.Tag.flexible_layout,
)
rnn_backward = define(
    "rnn_backward",
    f"({_BACKWARD}) -> ({', '.join(['Tensor?'] * DIFFERENTIABLE)})",
    _allocate_gradients,
    run_backward,
    torch.Tag.flexible_layout,
)
# For `is_grads_batched`, torch loops over an operator only if none of its results is optional.
_rnn_backward_each = define(
    "_rnn_backward_each",
    f"({_BACKWARD}) -> ({', '.join(['Tensor'] * DIFFERENTIABLE)})",
    _never_none(_allocate_gradients),
    _never_none(run_backward),
)
