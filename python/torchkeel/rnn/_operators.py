"""The operators that torch sees, for one layer and direction: schemas, allocation, fake kernels.

Both start with the arguments of `_LAYER`. Sequences are `[steps, batch, size]`, and the first and
last states `[1, batch, size]`. A tensor that is None is zero, or not wanted.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._library import define, require_one_device
from torchkeel._native import call, kernel

_LAYER = (
    "Tensor input, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? weight_hr, Tensor? h_0, Tensor? c_0, Tensor? h_reset, Tensor? c_reset, "
    "Tensor? resets, str cell, str precision, bool reverse"
)
# How many of those arguments have gradients, how many are tensors, and how many there are.
DIFFERENTIABLE, TENSORS, LAYER = 10, 11, 14

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_rnn = kernel("_rnn")
_rnn_stack = kernel("_rnn_stack")
_rnn_backward_into = kernel("_rnn_backward_into")


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The copies last for one call. What is saved for the backward pass is the caller's own."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _fake_forward(*arguments: Any) -> Results:
    require_one_device(arguments[TENSORS], *arguments[:TENSORS])
    input, _, weight_hh = arguments[:3]
    cell, _, _, all_states, for_backward = arguments[TENSORS:]
    steps, batch, _ = input.shape
    rows, outputs = weight_hh.shape
    has_cell = cell == "LSTM"
    hidden = rows // (4 if has_cell else 3)
    empty = input.new_empty
    return (
        empty(steps, batch, outputs),
        empty(steps, batch, hidden) if has_cell and (all_states or for_backward) else None,
        empty(1, batch, outputs) if not all_states else None,
        empty(1, batch, hidden) if has_cell and not all_states else None,
        empty(steps, batch, 4 * hidden) if for_backward else None,
    )


def run_forward(tensors: Sequence[Tensor | None], *options: Any) -> Results:
    results: Results = call(_rnn, *_contiguous(tensors), *options)
    return results


def run_stack(
    input: Tensor,
    weights: list[Tensor],
    has_bias: bool,
    rest: Sequence[Tensor | None],
    *options: str,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Several layers in one call, which no public operator has. `rest` is `h_0, c_0, resets`."""
    results: tuple[Tensor, Tensor, Tensor | None] = call(
        _rnn_stack, input.contiguous(), _contiguous(weights), has_bias, *_contiguous(rest), *options
    )
    return results


def _allocate_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if wanted else None
        for tensor, wanted in zip(arguments[:DIFFERENTIABLE], arguments[-1], strict=True)
    )


def run_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    gradients = _allocate_gradients(*arguments)
    layer = *_contiguous(arguments[:TENSORS]), *arguments[TENSORS:LAYER]
    call(_rnn_backward_into, *layer, *_contiguous(arguments[LAYER:-1]), *gradients)
    return gradients


rnn = define(
    "rnn",
    f"({_LAYER}, bool all_states, bool for_backward)"
    " -> (Tensor output, Tensor? cells, Tensor? h_n, Tensor? c_n, Tensor? gates)",
    _fake_forward,
    lambda *arguments: run_forward(arguments[:TENSORS], *arguments[TENSORS:]),
    torch.Tag.flexible_layout,
)
rnn_backward = define(
    "rnn_backward",
    f"({_LAYER}, Tensor output, Tensor? cells, Tensor gates, Tensor? grad_output, "
    "Tensor? grad_cells, Tensor? grad_h_n, Tensor? grad_c_n, bool[] wanted)"
    f" -> ({', '.join(['Tensor?'] * DIFFERENTIABLE)})",
    _allocate_gradients,
    run_backward,
    torch.Tag.flexible_layout,
)
