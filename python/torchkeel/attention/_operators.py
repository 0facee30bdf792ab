"""The operators that torch sees: schemas, allocation and fake kernels.

All start with a traced program and its captures. Later options can follow as arguments with
defaults, and later results can join the lists.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._library import define, needs_dispatch, require_one_device, schema_arguments


class Inputs(NamedTuple):
    """What follows the program and its captures in each of attention's operators.

    Small calls pass a plain tuple of its first fields, which is quicker to make.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    block_states: Tensor | None = None
    query_block: int = 0
    key_block: int = 0
    dropout_seed: Tensor | None = None
    dropout_p: float = 0.0
    # With `query_starts` the call is `varlen_attn`'s, and every tensor has that function's layout.
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None
    page_table: Tensor | None = None
    window_left: int | torch.SymInt = -1
    window_right: int | torch.SymInt = -1
    tokens_first: bool = False  # Dense tensors are `[batch, tokens, heads, dimension]`.
    deterministic: bool = False  # Also where torch's own switch is off.
    key_scale: Tensor | None = None  # Both only with `query_starts`.
    value_scale: Tensor | None = None
    eight_bit: bool = False  # `with_precision` expects it last.


NO_GRADIENTS_IN_8_BITS = 'there are no gradients with precision="8bit"'

# The public operators have arguments of their own before the dropout and before the packing.
_DROPOUT = Inputs._fields.index("dropout_seed")
_PACKING = Inputs._fields.index("query_starts")
_DEFAULTS = tuple(map(Inputs._field_defaults.get, Inputs._fields))

_STRIDES = torch.Tag.needs_exact_strides  # The results' strides follow those of the arguments.
_FORWARD = _native.kernel("_flex_attention")
_BACKWARD = _native.kernel("_flex_attention_backward")
_CLASSIFY_INTO = _native.kernel("_classify_blocks_into")

Fields = tuple[Any, ...]  # All of a NamedTuple's, in a plain tuple.
ForwardResults = tuple[Tensor, Tensor, list[Tensor]]  # The list: the LSE's residual, any maxima.


def completed(inputs: tuple[Any, ...]) -> Fields:
    """Adds the defaults of the fields that are left out."""
    return inputs + _DEFAULTS[len(inputs) :]


def empty_in_layout_of(tensor: Tensor, last_size: int) -> Tensor:
    """Keeps the order of `tensor`'s dimensions in memory, as bindings/torch/attention.cpp does."""
    shape, strides, last = (*tensor.shape[:-1], last_size), tensor.stride(), tensor.dim() - 1
    if tensor.is_contiguous() or strides[last] != 1 or 0 in strides:
        return tensor.new_empty(shape)
    order = sorted(range(last), key=strides.__getitem__, reverse=True)
    return torch.empty_permuted(shape, (*order, last), dtype=tensor.dtype, device=tensor.device)


def _fake_forward(*arguments: Any) -> ForwardResults:
    _, _, fields, max_scores = forward_arguments(*arguments)
    inputs = Inputs(*fields)
    require_one_device("flex_attention", *fields[:3])
    *batch, first, second, _ = inputs.query.shape
    rows = (second, first) if not batch or inputs.tokens_first else (first, second)
    lse = inputs.query.new_empty((*batch, *rows), dtype=torch.float32)
    saved = [torch.empty_like(lse) for _ in range(2 if max_scores else 1)]
    return empty_in_layout_of(inputs.query, inputs.value.size(-1)), lse, saved


def _with_torchs_switch(inputs: Fields) -> Fields:
    if not torch.are_deterministic_algorithms_enabled():
        return inputs
    return tuple(Inputs(*inputs)._replace(deterministic=True))


def run_forward(
    program: str,
    captures: list[Tensor],
    inputs: Fields,
    max_scores: bool,
    trainable: list[int] | None = None,
) -> ForwardResults:
    """`trainable` is None unless a backward pass is expected, which a GPU then compiles at once."""
    if expects_backward := trainable is not None:
        inputs = _with_torchs_switch(inputs)
    output, lse, residual, maxima = _native.call(
        _FORWARD, max_scores, trainable or [], expects_backward, program, captures, *inputs
    )
    return output, lse, [residual, maxima] if max_scores else [residual]


def dispatch_forward(
    program: str, captures: list[Tensor], inputs: Fields, max_scores: bool
) -> ForwardResults:
    results: ForwardResults = flex_attention(
        program, captures, *inputs[:_PACKING], max_scores, *inputs[_PACKING:]
    )
    return results


def forward_arguments(
    program: str, captures: list[Tensor], *rest: Any
) -> tuple[str, list[Tensor], Fields, bool]:
    """From those of the public operator. The dispatcher omits those that have their default."""
    inputs = completed(rest[:_PACKING] + rest[_PACKING + 1 :])
    return program, captures, inputs, len(rest) > _PACKING and rest[_PACKING]


class _Upstream(NamedTuple):
    """The forward pass's results, and their gradients."""

    output: Tensor
    lse: Tensor
    saved: list[Tensor]
    grad_output: Tensor
    grad_lse: Tensor | None


def _capture_gradients(query: Tensor, captures: list[Tensor], trainable: list[int]) -> list[Tensor]:
    return [query.new_zeros(captures[number].shape, dtype=torch.float32) for number in trainable]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    _, captures, inputs, _, trainable = _backward_arguments(*arguments)
    gradients = [empty_in_layout_of(tensor, tensor.size(-1)) for tensor in inputs[:3]]
    return gradients + _capture_gradients(inputs[0], captures, trainable)


def run_backward(
    program: str, captures: list[Tensor], inputs: Fields, upstream: Fields, trainable: list[int]
) -> list[Tensor]:
    """The float32 gradients of the `trainable` captures follow the value's."""
    output, lse, saved, grad_output, grad_lse = upstream
    trained = _capture_gradients(inputs[0], captures, trainable) if trainable else []
    own = output, lse, saved[0], grad_output, grad_lse, trainable, trained
    return [
        *_native.call(_BACKWARD, *own, program, captures, *_with_torchs_switch(inputs)),
        *trained,
    ]


def dispatch_backward(
    program: str, captures: list[Tensor], inputs: Fields, upstream: Fields, trainable: list[int]
) -> list[Tensor]:
    first, dropout, rest = inputs[:_DROPOUT], inputs[_DROPOUT:_PACKING], inputs[_PACKING:]
    gradients: list[Tensor] = flex_attention_backward(
        program, captures, *first, *upstream, *dropout, trainable or None, *rest
    )
    return gradients


def _backward_arguments(
    program: str, captures: list[Tensor], *rest: Any
) -> tuple[str, list[Tensor], Fields, Fields, list[int]]:
    end = _DROPOUT + len(_Upstream._fields)
    # Without the upstream tensors, `trainable` stands where the forward pass has `max_scores`.
    _, _, inputs, trainable = forward_arguments(program, captures, *rest[:_DROPOUT], *rest[end:])
    return program, captures, inputs, rest[_DROPOUT:end], trainable or []  # type: ignore[return-value]


def _allocate_states(
    program: str,
    captures: list[Tensor],
    shape: list[int],
    query_block: int,
    key_block: int,
    device: torch.device,
) -> Tensor:
    batch, heads, queries, keys = shape
    blocks = (queries + query_block - 1) // query_block, (keys + key_block - 1) // key_block
    return torch.empty(batch, heads, *blocks, dtype=torch.uint8, device=device)


def _run_classify(*arguments: Any) -> Tensor:
    program, captures, shape, query_block, key_block, _ = arguments
    states = _allocate_states(*arguments)
    if not states.is_meta:  # Without captures, no argument routes the call to the fake kernel.
        _native.call(_CLASSIFY_INTO, program, captures, *shape[2:], query_block, key_block, states)
    return states


def classify(program: str, captures: list[Tensor], *arguments: Any) -> Tensor:
    """`classify_blocks`, without the dispatcher unless something has to see the operator."""
    # With no capture, nothing would show a mode that watches only functions.
    run = classify_blocks if not captures or needs_dispatch(None, *captures) else _run_classify
    states: Tensor = run(program, captures, *arguments)
    return states


_TRACED = "str program, Tensor[] captures"
_ARGUMENTS = schema_arguments(Inputs)
# Arguments without a default follow the first part in the backward pass.
_FIRST = ", ".join([argument.partition("=")[0] for argument in _ARGUMENTS[:_DROPOUT]])
_SECOND, _THIRD = ", ".join(_ARGUMENTS[_DROPOUT:_PACKING]), ", ".join(_ARGUMENTS[_PACKING:])

flex_attention = define(
    "flex_attention",
    f"({_TRACED}, {_FIRST}, {_SECOND}, bool max_scores=False, {_THIRD})"
    " -> (Tensor output, Tensor lse, Tensor[] saved)",
    _fake_forward,
    lambda *arguments: run_forward(*forward_arguments(*arguments)),
    _STRIDES,
)
flex_attention_backward = define(
    "flex_attention_backward",
    f"({_TRACED}, {_FIRST}, {', '.join(schema_arguments(_Upstream))}, {_SECOND},"
    f" int[]? trainable=None, {_THIRD}) -> Tensor[]",
    _fake_backward,
    lambda *arguments: run_backward(*_backward_arguments(*arguments)),
    _STRIDES,
)
classify_blocks = define(
    "classify_blocks",
    f"({_TRACED}, SymInt[] shape, int query_block, int key_block, Device device) -> Tensor",
    _allocate_states,
    _run_classify,
    _STRIDES,
)
