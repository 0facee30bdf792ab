"""Attention's derivative, registered with its operator, and a shortcut for plain eager calls."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NoReturn, get_type_hints

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._internals import any_requires_grad, is_batched_gradient, plain_apply
from torchkeel._library import needs_dispatch

from . import _operators
from ._checks import unwanted_gradient
from ._operators import NO_GRADIENTS_IN_8_BITS, Fields, ForwardResults, Inputs, completed

_OUTPUT_ALONE = _native.kernel("_flex_attention_output")

# Autograd saves the tensors among the inputs, and the context keeps the rest.
_KINDS = [*get_type_hints(Inputs).values()]
_OPTIONAL = [place for place, kind in enumerate(_KINDS) if kind == Tensor | None]
_SETTINGS = [place for place in range(3, len(_KINDS)) if place not in _OPTIONAL]
_optional_tensors, _settings = itemgetter(*_OPTIONAL), itemgetter(*_SETTINGS)
_joined = itemgetter(*map([0, 1, 2, *_OPTIONAL, *_SETTINGS].index, range(len(_KINDS))))
_STATES, _SEED, _STARTS, _EIGHT_BIT = map(
    Inputs._fields.index, ("block_states", "dropout_seed", "query_starts", "eight_bit")
)


def attend_traced(
    program: str, captures: list[Tensor], count: int, *inputs: Any
) -> Sequence[Tensor]:
    """At least `count` of the output, the LSE and the greatest scores."""
    if not needs_dispatch("flex_attention", *inputs[:3], *captures):
        return attend_directly(program, captures, inputs, count)
    output, lse, saved = _operators.dispatch_forward(
        program, captures, completed(inputs), count > 2
    )
    return output, lse, *saved[1:]


def attend_directly(
    program: str, captures: list[Tensor], inputs: tuple[Any, ...], count: int
) -> Sequence[Tensor]:
    """The same, if nothing but autograd has to see the call."""
    query, key, value = inputs[:3]
    inputs = completed(inputs)
    if torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (captures and any_requires_grad(*captures))
    ):
        tensors, trainable = inputs[:3], _trainable(captures) if captures else []
        for number in trainable:
            tensors += (captures[number],)
        results: Sequence[Tensor] = _apply(tensors, (program, captures, inputs, count, trainable))
        return results
    if count == 1:
        return (_native.call(_OUTPUT_ALONE, program, captures, *inputs),)
    output, lse, saved = _operators.run_forward(program, captures, inputs, count > 2)
    return output, lse, *saved[1:]


def _trainable(captures: list[Tensor]) -> list[int]:
    return [number for number, tensor in enumerate(captures) if tensor.requires_grad]


class _Shortcut(torch.autograd.Function):
    """The operator without the dispatcher, whose handling of lists costs more than a small call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        program, captures, inputs, count, trainable = arguments[-1]
        results = _operators.run_forward(program, captures, inputs, count > 2, trainable)
        _save(ctx, program, captures, inputs, trainable, results)
        output, lse, saved = results
        if count == 1:
            return (output,)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*saved[1:])
        return output, lse, *saved[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return *_differentiate(ctx, *gradients[:2]), None


_apply = plain_apply(_Shortcut)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: ForwardResults) -> None:
    program, captures, fields, _ = _operators.forward_arguments(*inputs)
    _save(ctx, program, captures, fields, _trainable(captures), output)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2])


def _save(
    ctx: Any,
    program: str,
    captures: list[Tensor],
    inputs: Fields,
    trainable: list[int],
    results: ForwardResults,
) -> None:
    if inputs[_EIGHT_BIT]:
        name = "a captured tensor" if trainable else "an operand"
        raise unwanted_gradient(f"flex_attention: {NO_GRADIENTS_IN_8_BITS}", name)
    output, lse, saved = results
    # Every other optional tensor comes with `query_starts`.
    if captures or not inputs[_STATES] is inputs[_SEED] is inputs[_STARTS] is None:
        ctx.call = program, trainable, _settings(inputs)
        read = [x if x is None else saveable(x) for x in (*_optional_tensors(inputs), *captures)]
        ctx.save_for_backward(output, lse, saved[0], *inputs[:3], *read)
    else:
        ctx.call = program, trainable, inputs[3:]
        ctx.save_for_backward(output, lse, saved[0], inputs[0], inputs[1], inputs[2])


def saveable(tensor: Tensor | None) -> Tensor | None:
    """Autograd refuses inference tensors, and a mask cached during evaluation is one."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def _differentiate(
    ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None = None
) -> list[Tensor]:
    """The gradients of the query, the key, the value and the trainable captures."""
    program, trainable, settings = ctx.call
    output, lse, residual, *tensors = ctx.saved_tensors
    first_capture = 3 + len(_OPTIONAL)
    inputs, captures = (*tensors[:first_capture], *settings), tensors[first_capture:]
    if len(tensors) > 3:
        inputs = _joined(inputs)
    if grad_output is None:
        grad_output = torch.zeros_like(output)
    is_seen = needs_backward_operator(grad_output, grad_lse, *tensors)
    backward = _operators.dispatch_backward if is_seen else _operators.run_backward
    upstream = output, lse, [residual], grad_output, grad_lse
    # Autograd rounds each float32 gradient to the dtype of its capture.
    return backward(program, captures, inputs, upstream, trainable)


def needs_backward_operator(grad_output: Tensor, grad_lse: Tensor | None, *saved: Any) -> bool:
    if is_batched_gradient(grad_output) or (grad_lse is not None and is_batched_gradient(grad_lse)):
        raise NotImplementedError("flex_attention: batched gradients are not implemented")
    # With grad mode on, the operator is what refuses a second derivative.
    return (
        needs_dispatch("flex_attention", grad_output, grad_lse, *saved) or torch.is_grad_enabled()
    )


def _differentiate_operator(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    query, key, value, *trained = _differentiate(ctx, *gradients[:2])
    by_number = dict(zip(ctx.call[1], trained, strict=True))
    _, captures, _, _, _, *constants = ctx.needs_input_grad
    by_capture = [by_number.get(number) for number in range(len(captures))]
    return None, by_capture, query, key, value, *[None] * len(constants)


def _refuse_double_backward(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("flex_attention: the second derivative is not implemented")


torch.library.register_autograd(
    _operators.flex_attention, _differentiate_operator, setup_context=_set_up
)
torch.library.register_autograd(_operators.flex_attention_backward, _refuse_double_backward)
