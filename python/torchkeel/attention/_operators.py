"""The operators that torch sees: schemas, allocation and fake kernels.

Each allocates its results, which keeps torch's own out-of-memory errors, and has C++ fill them. All
start with a traced program and its captures. Later options can follow as arguments with defaults,
and later results can join the lists.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._library import are_transforms_active, define, is_observed

_INPUTS = (
    "str program, Tensor[] captures, Tensor query, Tensor key, Tensor value, float scale, "
    "Tensor? block_states, int query_block, int key_block"
)
_DROPOUT = "Tensor? dropout_seed=None, float dropout_p=0.0"
# With `query_starts` the call is `varlen_attn`'s, and every tensor has that function's layout.
_PACKING = (
    "Tensor? query_starts=None, Tensor? key_starts=None, Tensor? key_lengths=None, "
    "Tensor? page_table=None, SymInt window_left=-1, SymInt window_right=-1"
)
PACKING_TENSORS = _PACKING.count("Tensor")
_STRIDES = torch.Tag.needs_exact_strides  # The results' strides follow those of the arguments.
_FORWARD_INTO = _native.ops._flex_attention_into.default
_OUTPUT_INTO = _native.ops._flex_attention_output_into.default


def empty_in_layout_of(tensor: Tensor, last_size: int) -> Tensor:
    """Keeps the order of `tensor`'s dimensions in memory, if its rows are contiguous."""
    shape, strides, last = (*tensor.shape[:-1], last_size), tensor.stride(), tensor.dim() - 1
    if tensor.is_contiguous() or strides[last] != 1 or 0 in strides:
        return tensor.new_empty(shape)
    order = sorted(range(last), key=strides.__getitem__, reverse=True)
    return torch.empty_permuted(shape, (*order, last), dtype=tensor.dtype, device=tensor.device)


class ForwardCall(NamedTuple):
    """The arguments of `flex_attention`. The dispatcher omits those that have their default."""

    program: str
    captures: list[Tensor]
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    block_states: Tensor | None
    query_block: int
    key_block: int
    dropout_seed: Tensor | None = None
    dropout_p: float = 0.0
    max_scores: bool = False  # Whether they follow the LSE's residual in `saved`.
    packing: tuple[Any, ...] = ()  # The rest, as in `_PACKING`.

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> "ForwardCall":
        if len(arguments) > _PACKING_AT:
            arguments = *arguments[:_PACKING_AT], arguments[_PACKING_AT:]
        return cls(*arguments)

    def trainable(self) -> list[int]:
        return [number for number, tensor in enumerate(self.captures) if tensor.requires_grad]


class _BackwardCall(NamedTuple):
    """The arguments of `flex_attention_backward` between the shared ones and `_PACKING`."""

    output: Tensor
    lse: Tensor
    saved: list[Tensor]
    grad_output: Tensor
    grad_lse: Tensor | None
    dropout_seed: Tensor | None = None
    dropout_p: float = 0.0
    trainable: list[int] | None = None  # The captures whose float32 gradients follow the value's.


# Both operators start with the same arguments, up to `key_block`, and end with `_PACKING`.
_SHARED = ForwardCall._fields.index("dropout_seed")
_MAX_SCORES_AT = ForwardCall._fields.index("max_scores")
_PACKING_AT = ForwardCall._fields.index("packing")
_BACKWARD_PACKING_AT = _SHARED + len(_BackwardCall._fields)


def _allocate_forward(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    return _results_of(ForwardCall.of(arguments))


def _results_of(call: ForwardCall) -> tuple[Tensor, Tensor, list[Tensor]]:
    shape = call.query.shape
    rows = (shape[1], shape[0]) if len(shape) == 3 else shape[:3]
    lse = call.query.new_empty(rows, dtype=torch.float32)
    saved = [torch.empty_like(lse)]
    if call.max_scores:
        saved.append(torch.empty_like(lse))
    return empty_in_layout_of(call.query, call.value.shape[-1]), lse, saved


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    return run_forward(ForwardCall.of(arguments))


def run_forward(
    call: ForwardCall, expects_backward: bool = False
) -> tuple[Tensor, Tensor, list[Tensor]]:
    output, lse, saved = _results_of(call)
    trainable = call.trainable() if expects_backward else []
    for_backward = trainable, torch.are_deterministic_algorithms_enabled(), expects_backward
    results = output, lse, saved[0], saved[1] if call.max_scores else None
    _native.call(_FORWARD_INTO, *results, *for_backward, *call[:_MAX_SCORES_AT], *call.packing)
    return output, lse, saved


def run_for_output(arguments: tuple[Any, ...]) -> Tensor:
    """Takes the arguments of `flex_attention`, and saves two allocations and six arguments."""
    query, value_dim = arguments[2], arguments[4].shape[-1]
    if query.is_contiguous() and query.shape[-1] == value_dim:
        output = torch.empty_like(query)
    else:
        output = empty_in_layout_of(query, value_dim)
    _native.call(_OUTPUT_INTO, output, *arguments[:_MAX_SCORES_AT], *arguments[_PACKING_AT:])
    return output


def _allocate_backward(*arguments: Any) -> list[Tensor]:
    _, captures, query, key, value, *_ = arguments
    trainable = _BackwardCall(*arguments[_SHARED:_BACKWARD_PACKING_AT]).trainable or []
    return [
        *[empty_in_layout_of(tensor, tensor.size(-1)) for tensor in (query, key, value)],
        *[query.new_zeros(captures[number].shape, dtype=torch.float32) for number in trainable],
    ]


def run_backward(*arguments: Any) -> list[Tensor]:
    call = _BackwardCall(*arguments[_SHARED:_BACKWARD_PACKING_AT])
    gradients = _allocate_backward(*arguments)
    _native.call(
        _native.ops._flex_attention_backward_into.default,
        *(*gradients[:3], gradients[3:]),
        *(call.output, call.lse, call.saved[0], call.grad_output, call.grad_lse),
        *(call.trainable or [], torch.are_deterministic_algorithms_enabled()),
        *(*arguments[:_SHARED], call.dropout_seed, call.dropout_p),
        *arguments[_BACKWARD_PACKING_AT:],
    )
    return gradients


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
    return torch.empty((batch, heads, *blocks), dtype=torch.uint8, device=device)


def _run_classify(*arguments: Any) -> Tensor:
    program, captures, shape, query_block, key_block, _ = arguments
    states = _allocate_states(*arguments)
    if not states.is_meta:  # Without captures, no argument routes the call to the fake kernel.
        operator = _native.ops._classify_blocks_into.default
        _native.call(operator, program, captures, *shape[2:], query_block, key_block, states)
    return states


def classify(program: str, captures: list[Tensor], *arguments: Any) -> Tensor:
    """`classify_blocks`, without the dispatcher unless something has to see the operator."""
    # With no capture, nothing would show a mode that watches only functions.
    is_plain = captures and not (are_transforms_active() or is_observed(*captures))
    states: Tensor = (_run_classify if is_plain else classify_blocks)(program, captures, *arguments)
    return states


flex_attention = define(
    "flex_attention",
    f"({_INPUTS}, {_DROPOUT}, bool max_scores=False, {_PACKING})"
    " -> (Tensor output, Tensor lse, Tensor[] saved)",
    _allocate_forward,
    _run_forward,
    _STRIDES,
)
flex_attention_backward = define(
    "flex_attention_backward",
    f"({_INPUTS}, Tensor output, Tensor lse, Tensor[] saved, Tensor grad_output, Tensor? grad_lse,"
    f" {_DROPOUT}, int[]? trainable=None, {_PACKING}) -> Tensor[]",
    _allocate_backward,
    run_backward,
    _STRIDES,
)
classify_blocks = define(
    "classify_blocks",
    "(str program, Tensor[] captures, SymInt[] shape, int query_block, int key_block, "
    "Device device) -> Tensor",
    _allocate_states,
    _run_classify,
    _STRIDES,
)
