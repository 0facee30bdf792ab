"""`flex_attention` for DTensors that are sharded by batch and head.

The query's placements decide. Each rank runs its own sequences and heads, whose first numbers the
modifications read from captured tensors, so that all ranks run one program.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchkeel._library import needs_grad, refuse_transformed
from torchkeel._ranks.agreement import agreement
from torchkeel._ranks.mesh import from_local, own_span, require_own_shape
from torchkeel.attention import _operators
from torchkeel.attention._dispatch import call_traced
from torchkeel.attention._eager import OPERATORS
from torchkeel.attention._precision import Precision, with_precision
from torchkeel.attention._preparation import check_options, dropout_seed, prepare
from torchkeel.attention._tracer import Mods, trace

from .parts import describe_attention, reindexed

_OPERATOR = "flex_attention"
_NAMES = "query", "key", "value"
_BATCH, _HEADS = 0, 1


def sharded_attention(
    inputs: tuple[Any, ...],
    return_lse: bool,
    return_aux: Any,
    dropout_p: float,
    precision: Precision,
) -> Any:
    """The output, the LSE and any greatest scores. `inputs` are `prepare`'s, with a DTensor."""
    mesh = next(tensor for tensor in inputs[:3] if isinstance(tensor, DTensor)).device_mesh
    if torch.compiler.is_dynamo_compiling():
        mods, arguments = _plan(mesh, inputs, return_lse, return_aux, dropout_p, precision)
        return call_traced("attend_shards", mods, arguments[0].device, arguments)
    with agreement(_OPERATOR, mesh.get_all_groups()) as facts:
        mods, arguments = _plan(mesh, inputs, return_lse, return_aux, dropout_p, precision)
        program, captures = trace(mods, arguments[0].device)
        facts.update(describe_attention(mods, arguments[:7], dropout_p))
        for name, tensor in zip(_NAMES, inputs, strict=False):
            require_own_shape(_OPERATOR, name, tensor)
            facts[f"the {name}'s placements"] = tensor.placements
            facts[f"whether the {name} needs a gradient"] = needs_grad(tensor)
        refuse_transformed(_OPERATOR, *inputs[:3], *captures)
        trained = [list(tensor.shape) for tensor in captures if needs_grad(tensor)]
        facts["the shapes of learned captures"] = trained
    return _attend_shards(program, captures, *arguments)


def _plan(
    mesh: DeviceMesh,
    inputs: tuple[Any, ...],
    return_lse: bool,
    return_aux: Any,
    dropout_p: float,
    precision: Precision,
) -> tuple[Mods, tuple[Any, ...]]:
    """What to trace and the arguments of `_attend_shards`. It does not communicate."""
    check_options(return_lse, return_aux, dropout_p)
    for name, tensor in zip(_NAMES, inputs, strict=False):
        if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
            got = tensor.device_mesh if isinstance(tensor, DTensor) else type(tensor).__name__
            raise TypeError(f"{_OPERATOR}: {name} must be a DTensor on {mesh} too, got {got}")
    mods, arguments = prepare(*inputs)
    query, key, states = arguments[0], arguments[1], arguments[4]
    _require_whole_call(query, key, arguments[2], states)
    placements = _placements(query)
    first_batch, first_head = [
        torch.full((), start, dtype=torch.int32, device=query.device)
        for start, _ in [own_span(query.size(dim), dim, mesh, placements) for dim in (0, 1)]
    ]
    mods = reindexed(mods, lambda b, h, q, k: (b + first_batch, h + first_head, q, k))
    seed = None
    if dropout_p > 0:
        # Ranks that are seeded alike drop the same pairs only if they are replicas.
        seed = dropout_seed(query)
        seed += torch.stack([first_batch, first_head])
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    dense = (*arguments, seed, float(dropout_p))
    if precision is None:
        return mods, (*dense, wants_max)
    return mods, (*dense, wants_max, *with_precision(_OPERATOR, precision, dense)[len(dense) :])


def _require_whole_call(query: Tensor, key: Tensor, value: Tensor, states: Tensor | None) -> None:
    """The kernels see only the shards, which may fit together although the tensors do not."""
    batch, heads = query.shape[:2]
    groups_fit = heads % key.size(1) == 0 if key.size(1) else heads == 0
    if key.size(0) != batch or not groups_fit or key.shape[:3] != value.shape[:3]:
        raise ValueError(
            f"{_OPERATOR}: key and value must have the query's batch size, the same length, and "
            f"the same heads, which divide the query's, got shapes {list(query.shape)}, "
            f"{list(key.shape)} and {list(value.shape)}"
        )
    if states is not None and (
        states.size(0) not in (1, batch) or states.size(1) not in (1, heads)
    ):
        raise ValueError(
            f"{_OPERATOR}: block_mask must be for 1 or {batch} sequences and 1 or {heads} heads, "
            f"got {states.size(0)} and {states.size(1)}"
        )


def _placements(query: DTensor) -> list[Placement]:
    """Those of the call and its results: the query's, once it holds no partial sums."""
    for placement in query.placements:
        is_shard = type(placement) is Shard and placement.dim in (_BATCH, _HEADS)
        if not (is_shard or placement.is_replicate() or placement.is_partial()):
            raise ValueError(
                f"{_OPERATOR}: query may be sharded only by batch and head, got placements "
                f"{query.placements}. To shard the sequence, call context_parallel_attention"
            )
    return [Replicate() if placement.is_partial() else placement for placement in query.placements]


def _attend_shards(
    program: str,
    captures: list[Tensor],
    query: DTensor,
    key: DTensor,
    value: DTensor,
    scale: float,
    states: Tensor | None,
    *options: Any,
) -> list[Tensor]:
    mesh, placements = query.device_mesh, _placements(query)
    spans = [own_span(query.size(dim), dim, mesh, placements) for dim in (_BATCH, _HEADS)]
    for dim, span in enumerate(spans):
        if states is not None and states.size(dim) > 1:
            states = states.narrow(dim, *span).contiguous()
    output, lse, (_, *max_scores) = _operators.flex_attention(
        program,
        [_whole_capture(capture, mesh, placements) for capture in captures],
        query.redistribute(mesh, placements).to_local(),
        _own_heads(key, query.size(_HEADS), spans[_HEADS], placements),
        _own_heads(value, query.size(_HEADS), spans[_HEADS], placements),
        scale,
        states,
        *options,
    )
    whole = torch.empty_strided(query.shape, query.stride(), device="meta")
    whole = _operators.empty_in_layout_of(whole, value.size(3))
    return [
        from_local(output, mesh, placements, whole.shape, whole.stride()),
        *[from_local(rows, mesh, placements, query.shape[:3]) for rows in (lse, *max_scores)],
    ]


def _own_heads(
    tensor: DTensor, heads: int, span: tuple[int, int], placements: Sequence[Placement]
) -> Tensor:
    """The keys or the values that this rank's `span` of the query's `heads` attends to."""
    mesh, key_heads = tensor.device_mesh, tensor.size(_HEADS)
    by_head = [placement.is_shard(_HEADS) for placement in placements]
    shards = math.prod([mesh.size(dim) for dim in range(mesh.ndim) if by_head[dim]])
    if key_heads == heads or key_heads % shards == 0:
        return tensor.redistribute(mesh, placements).to_local()

    # Several ranks may need one head, so each takes from all heads and adds to their gradient.
    pairs = list(zip(by_head, placements, strict=True))
    whole = tensor.redistribute(mesh, [Replicate() if cut else kept for cut, kept in pairs])
    local = whole.to_local(grad_placements=[Partial() if cut else kept for cut, kept in pairs])
    (start, count), group = span, heads // key_heads
    if count > 0 and start // group == (start + count - 1) // group:
        return local.narrow(_HEADS, start // group, 1)
    if start % group == 0 and count % group == 0:
        return local.narrow(_HEADS, start // group, count // group)
    wanted = torch.arange(start, start + count, device=local.device) // group
    return local.index_select(_HEADS, wanted)


def _whole_capture(capture: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """All of a captured tensor, with a gradient that is summed over the shards of the call."""
    if not isinstance(capture, DTensor):
        if not needs_grad(capture):
            return capture
        capture = DTensor.from_local(capture, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif capture.device_mesh != mesh:
        return _whole_capture(capture.full_tensor(), mesh, placements)
    summed = [Partial() if placement.is_shard() else placement for placement in placements]
    return capture.redistribute(mesh, [Replicate()] * mesh.ndim).to_local(grad_placements=summed)


OPERATORS["attend_shards"] = _attend_shards
