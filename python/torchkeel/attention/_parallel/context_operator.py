"""Context-parallel attention as one operator, so that a compiler sees none of its transfers.

Only this rank's keys and values are saved. The backward pass fetches the others again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchkeel._library import define
from torchkeel._ranks.agreement import agreement, digest, is_capturing
from torchkeel.attention._attention import explain
from torchkeel.attention._autograd import saveable
from torchkeel.attention._eager import OPERATORS
from torchkeel.attention._operators import empty_in_layout_of

from .context_call import Arguments, Call, Positions
from .softmax import RunningSoftmax

NAME = "context_parallel_attention"
_INPUTS = (
    "str program, Tensor[] captures, Tensor query, Tensor key, Tensor value, float scale, "
    "Tensor? block_states, int query_block, int key_block, Tensor? dropout_seed, float dropout_p, "
    "Tensor? cu_seq, int[] places, Tensor? layout, Tensor? key_layout, SymInt keys, int? steps, "
    "str group, bool is_agreed"
)
_COUNT = len(Arguments._fields)
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe  # The host plans the transfers.


def arguments_for(program: str, captures: list[Tensor], *rest: Any) -> Arguments:
    """`rest` has the stand-ins for `Positions`, and then the other arguments but for `places`."""
    stand_ins, rest = rest[: len(Positions._fields)], rest[len(Positions._fields) :]
    numbers = {id(capture): number for number, capture in enumerate(captures)}
    places = [numbers.get(id(stand_in), -1) for stand_in in stand_ins]
    split = Arguments._fields.index("places") - 2
    return Arguments._make((program, captures, *rest[:split], places, *rest[split:]))


def facts_of(call: Call) -> dict[str, Any]:
    """Makes the checks that need real tensors, and gives what the ranks must agree on."""
    x = call.arguments
    explain(x.query, x.key, x.value, enable_gqa=True)  # The kernels' own checks, with no launch.
    facts: dict[str, Any] = {}
    layouts = call.layout, call.key_layout, call.key_layout
    for name, tensor, layout in zip(("query", "key", "value"), x[2:5], layouts, strict=True):
        facts[f"the whole {name}'s shape"] = [*tensor.shape[:2], layout.length, tensor.size(3)]
        facts[f"the {name}'s dtype"] = tensor.dtype
    states, blocks = x.block_states, (x.query_block, x.key_block)
    return facts | {
        "the kind of device": x.query.device.type,
        "scale": x.scale,
        "dropout_p": x.dropout_p,
        "block_mask's blocks": None if states is None else (list(states.shape), blocks),
        "whether there is a mask or a score_mod": bool(x.program),
        "cu_seq": None if x.cu_seq is None else _checked_boundaries(x.cu_seq, x.keys),
        "layout": call.layout,
        "key_layout": call.key_layout,
        "steps": x.steps,
    }


def _checked_boundaries(cu_seq: Tensor, length: int) -> str:
    if is_capturing():  # The kernels then find what they can.
        return ""
    ends = cu_seq.tolist()
    if ends[0] != 0 or ends[-1] > length or ends != sorted(ends):
        raise ValueError(f"{NAME}: cu_seq must rise from 0 to at most {length}, got {cu_seq}")
    return f"{len(ends) - 1} documents <{digest(ends):014x}>"


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = Arguments(*arguments)
    lse = x.query.new_empty(x.query.shape[:3], dtype=torch.float32)
    needs = torch.empty(x.needs_shape(), dtype=torch.bool, device="cpu")
    return empty_in_layout_of(x.query, x.value.size(3)), lse, torch.empty_like(lse), needs


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call(Arguments(*arguments))
    if not call.arguments.is_agreed:
        with agreement(NAME, [call.group]) as facts:
            facts.update(facts_of(call))
    needs = call.needs()
    parts = iter(call.exchange(needs))
    softmax = RunningSoftmax(*call.forward(*next(parts)))
    for step, key, value in parts:
        if key.size(2) > 0:
            softmax.add(*call.forward(step, key, value))
    return tuple(map(Tensor.copy_, _allocate(*arguments), (*softmax.results(), needs)))


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    x, (*_, trainable, for_keys) = Arguments(*arguments[:_COUNT]), arguments
    inputs = x[2:5] if for_keys else x[2:3]
    trained = [x.captures[number] for number in trainable]
    return [empty_in_layout_of(tensor, tensor.size(3)) for tensor in inputs] + [
        x.query.new_empty(capture.shape, dtype=torch.float32) for capture in trained
    ]


def _backward(*arguments: Any) -> list[Tensor]:
    call, (needs, *merged, trainable, for_keys) = (
        Call(Arguments(*arguments[:_COUNT])),
        arguments[_COUNT:],
    )
    exchange = call.exchange(needs)
    totals: list[Tensor] = []  # For the query and the trainable captures.
    for step, key, value in exchange:
        of_keys = [key, value]  # Empty, if this rank only sends in this step.
        if step is None or key.size(2) > 0:
            grad_query, *others = call.backward(step, key, value, merged, trainable)
            of_keys, shares = others[:2], [grad_query, *others[2:]]
            totals = [*map(Tensor.add_, totals, shares)] if step else [*map(Tensor.float, shares)]
        if for_keys:
            exchange.return_gradients(step, of_keys)
    totals[1:1] = exchange.gradients()
    return [*map(Tensor.copy_, _allocate_gradients(*arguments), totals)]


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    captures = inputs[1]
    ctx.tensor_places = [place for place, x in enumerate(inputs) if isinstance(x, Tensor)]
    ctx.constants = [None if x is captures or isinstance(x, Tensor) else x for x in inputs]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    tensors = [inputs[place] for place in ctx.tensor_places]
    ctx.save_for_backward(*output, *map(saveable, tensors), *map(saveable, captures))


def _differentiate(ctx: Any, grad_output: Tensor | None, *upstream: Any) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{NAME}: the second derivative is not implemented")
    output, lse, residual, needs, *tensors = ctx.saved_tensors
    inputs = ctx.constants.copy()
    for place in ctx.tensor_places:
        inputs[place] = tensors.pop(0)
    inputs[1] = tensors
    _, for_captures, _, for_key, for_value, *others = ctx.needs_input_grad
    trainable = [number for number, is_needed in enumerate(for_captures) if is_needed]
    grad_output = torch.zeros_like(output) if grad_output is None else grad_output
    merged, for_keys = (output, lse, residual, grad_output, upstream[0]), for_key or for_value
    grad_query, *rest = _backward_operator(*inputs, needs, *merged, trainable, for_keys)
    of_keys = [rest.pop(0), rest.pop(0)] if for_keys else [None, None]
    # Autograd rounds each float32 gradient to the dtype of its capture.
    by_number = dict(zip(trainable, rest, strict=True))
    of_captures = [by_number.get(number) for number in range(len(tensors))]
    return None, of_captures, grad_query, *of_keys, *[None] * len(others)


operator = define(
    NAME,
    f"({_INPUTS}) -> (Tensor output, Tensor lse, Tensor residual, Tensor needs)",
    _allocate,
    _forward,
    *_TAGS,
)
_backward_operator = define(
    f"{NAME}_backward",
    f"({_INPUTS}, Tensor needs, Tensor output, Tensor lse, Tensor residual, Tensor grad_output, "
    "Tensor? grad_lse, int[] trainable, bool for_keys) -> Tensor[]",
    _allocate_gradients,
    _backward,
    *_TAGS,
)
torch.library.register_autograd(operator, _differentiate, setup_context=_set_up)
OPERATORS[NAME] = lambda *arguments: operator(*arguments_for(*arguments))
