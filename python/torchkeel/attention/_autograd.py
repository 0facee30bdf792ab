"""Attention's derivative, registered with its operator, and a shortcut for plain eager calls."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchkeel._library import is_observed, refuse_transformed

from . import _operators
from ._operators import PACKING_TENSORS, ForwardCall

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def attend(*arguments: Any) -> Sequence[Tensor]:
    """The output, the LSE and, if asked for, the greatest scores of `flex_attention`.

    It takes the operator's arguments, and then whether the output alone will do.
    """
    inputs, output_suffices = arguments[:-1], arguments[-1]
    captures = inputs[1]
    tensors = *inputs[2:5], *captures
    refuse_transformed("flex_attention", *tensors)
    if is_observed(*tensors):
        output, lse, saved = _operators.flex_attention(*inputs)
    elif torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors)):
        call, trainable = ForwardCall.of(inputs), filter(_REQUIRES_GRAD, captures)
        results: Sequence[Tensor] = _Shortcut.apply(call, *tensors[:3], *trainable)
        return results
    elif output_suffices:
        return (_operators.run_for_output(inputs),)
    else:
        output, lse, saved = _operators.run_forward(ForwardCall.of(inputs))
    return output, lse, *saved[1:]


class _Shortcut(torch.autograd.Function):
    """The operator without the dispatcher, whose handling of lists costs more than a small call."""

    @staticmethod
    def forward(ctx: Any, call: ForwardCall, *differentiable: Tensor) -> tuple[Tensor, ...]:
        expects_backward = any(ctx.needs_input_grad)
        output, lse, saved = _operators.run_forward(call, expects_backward)
        if expects_backward:
            _save(ctx, call, (output, lse, saved))
        return output, lse, *saved[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *_differentiate(ctx, *gradients[:2])


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, list[Tensor]]) -> None:
    _save(ctx, ForwardCall.of(inputs), output)


def _save(ctx: Any, call: ForwardCall, output: tuple[Tensor, Tensor, list[Tensor]]) -> None:
    result, lse, saved = output
    ctx.program, ctx.dropout_p, ctx.trainable = call.program, call.dropout_p, call.trainable()
    ctx.scale, ctx.block_size = call.scale, (call.query_block, call.key_block)
    packing, ctx.window = call.packing[:PACKING_TENSORS], call.packing[PACKING_TENSORS:]
    ctx.capture_count = len(call.captures)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    read = map(saveable, (call.block_states, call.dropout_seed, *call.captures, *packing))
    ctx.save_for_backward(call.query, call.key, call.value, result, lse, saved[0], *read)


def saveable(tensor: Tensor | None) -> Tensor | None:
    """Autograd refuses inference tensors, and a mask cached during evaluation is one."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def _differentiate(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> list[Tensor]:
    """The gradients of the query, the key, the value and the trainable captures."""
    query, key, value, output, lse, residual, states, seed, *rest = ctx.saved_tensors
    captures, packing = rest[: ctx.capture_count], rest[ctx.capture_count :]
    upstream = [gradient for gradient in (grad_output, grad_lse) if gradient is not None]
    refuse_transformed("flex_attention", *upstream)
    if any(map(torch._C._functorch.is_legacy_batchedtensor, upstream)):
        raise NotImplementedError("flex_attention: batched gradients are not implemented")
    if grad_output is None:
        grad_output = torch.zeros_like(output)
    # With grad mode on, the operator is what refuses a second derivative.
    dispatched = torch.is_grad_enabled() or is_observed(grad_output, query, key, value, *captures)
    backward = _operators.flex_attention_backward if dispatched else _operators.run_backward
    inputs = ctx.program, captures, query, key, value, ctx.scale, states, *ctx.block_size
    options = seed, ctx.dropout_p, ctx.trainable or None, *packing, *ctx.window
    # Autograd rounds each float32 gradient to the dtype of its capture.
    gradients: list[Tensor] = backward(
        *inputs, output, lse, [residual], grad_output, grad_lse, *options
    )
    return gradients


def _differentiate_operator(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    query, key, value, *trained = _differentiate(ctx, *gradients[:2])
    by_number = dict(zip(ctx.trainable, trained, strict=True))
    _, captures, _, _, _, *constants = ctx.needs_input_grad
    by_capture = [by_number.get(number) for number in range(len(captures))]
    return None, by_capture, query, key, value, *[None] * len(constants)


def _refuse_double_backward(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("flex_attention: the second derivative is not implemented")


torch.library.register_autograd(
    _operators.flex_attention, _differentiate_operator, setup_context=_set_up
)
torch.library.register_autograd(_operators.flex_attention_backward, _refuse_double_backward)
