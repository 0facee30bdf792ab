"""A layer's derivative, registered with its operator, and a shortcut for plain eager calls."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchkeel._internals import is_batched_gradient, is_zero_tensor, plain_apply
from torchkeel._library import needs_dispatch, needs_grad

from . import _operators
from ._checks import name_of
from ._operators import DIFFERENTIABLE, FORWARD, LAYER, TENSORS, Layout

_NO_GRADIENTS = (None,) * 8  # For `resets`, the options and the layout.


def run_layer(tensors: Sequence[Any], layout: Layout, *options: Any) -> Sequence[Any]:
    """The operator `rnn`, less `for_backward` and `gates`."""
    if not needs_dispatch(options[0], *tensors):
        return run_plain(tensors, layout, *options)
    results: Sequence[Any] = _operators.rnn(*tensors, *options, needs_grad(*tensors), *layout)
    return results[:4]


def run_plain(tensors: Sequence[Any], layout: Layout, *options: Any) -> Sequence[Any]:
    """The same, if nothing but autograd has to see the call."""
    if needs_grad(*tensors):
        results: Sequence[Any] = _apply(tensors, (*options, True, *layout))
        return results
    return _operators.run_forward(tensors, *options, False, *layout)[:4]


class _Shortcut(torch.autograd.Function):
    """The operator without the dispatcher, which costs more than a step of a rollout."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        tensors, options = inputs[:TENSORS], inputs[TENSORS]
        results = _operators.run_forward(tensors, *options)
        _save(ctx, tensors + options, results)
        return results[:4]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *upstream)[: TENSORS + 1]


_apply = plain_apply(_Shortcut)


def _save(ctx: Any, inputs: tuple[Any, ...], results: _operators.Results) -> None:
    output, cells, _, _, gates = results
    ctx.options, ctx.layout = inputs[TENSORS:LAYER], inputs[FORWARD:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:TENSORS], output, cells, gates)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: _operators.Results) -> None:
    _save(ctx, inputs, output)
    if (gates := output[-1]) is not None:
        ctx.mark_non_differentiable(gates)


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, output, cells, gates = ctx.saved_tensors
    layer = *tensors, *ctx.options
    if gates is None:  # A graph that was traced for inference is being trained.
        output, cells, _, _, gates = _operators.rnn(*layer, True, True, *ctx.layout)
    # Derivatives such as sgn's are zeros with no memory behind them.
    upstream = tuple(None if x is None or is_zero_tensor(x) else x for x in upstream)
    # With grad mode on, the operator is what refuses a second derivative.
    dispatched = torch.is_grad_enabled() or needs_dispatch(None, output, *upstream)
    backward = _operators.rnn_backward if dispatched else _operators.run_backward
    if any(x is not None and is_batched_gradient(x) for x in upstream):
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name_of(ctx.options[0])}: the second derivative is not implemented"
            )
        backward = _operators.run_backward_batched
    wanted = ctx.needs_input_grad[:DIFFERENTIABLE]
    gradients = backward(*layer, output, cells, gates, *upstream[:4], wanted, *ctx.layout)
    return *gradients, *_NO_GRADIENTS


def _note_cell(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.cell = name_of(inputs[TENSORS])


def _refuse_double_backward(ctx: Any, *upstream: Any) -> NoReturn:
    raise NotImplementedError(f"{ctx.cell}: the second derivative is not implemented")


torch.library.register_autograd(_operators.rnn, _differentiate, setup_context=_set_up)
torch.library.register_autograd(
    _operators.rnn_backward, _refuse_double_backward, setup_context=_note_cell
)
