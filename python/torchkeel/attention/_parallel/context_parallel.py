"""Attention over a sequence whose tokens are spread over the ranks of a process group.

Queries stay where they are, and meet the keys a step at a time. The modifications are traced once,
reading positions from captured tensors, so every rank and step runs the same program.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchkeel._arguments import positive_size, require_tensor, require_tensors, wrong_dtype
from torchkeel._library import has_dtensor, needs_grad, refuse_transformed
from torchkeel._ranks.agreement import agreement, member_group
from torchkeel.attention._block_mask import BlockMask
from torchkeel.attention._checks import on_another_device
from torchkeel.attention._dispatch import call_traced
from torchkeel.attention._preparation import NO_DROPOUT, check_options, dropout_seed, prepare
from torchkeel.attention._tracer import MaskMod, Mods, ScoreMod, trace

from .context_call import Call, Positions
from .context_operator import NAME, arguments_for, facts_of, operator
from .layout import SequenceLayout
from .parts import reindexed

_INDICES = torch.int32, torch.int64


def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    *,
    mask_mod: MaskMod | None = None,
    dropout_p: float = NO_DROPOUT,
    cu_seq: Tensor | None = None,
    layout: SequenceLayout | None = None,
    key_layout: SequenceLayout | None = None,
    group: dist.ProcessGroup | None = None,
    steps: int | None = None,
) -> Any:
    """`flex_attention` for this rank's queries, over the keys and values of all ranks.

    Every rank of `group` must call it, and later run its backward pass, in the same order.

    Args:
        query: This rank's tokens, `[batch, heads, layout.lengths[rank], head_dim]`.
        key: This rank's keys.
        value: This rank's values.
        score_mod: Sees positions in the whole sequence. A tensor that it captures gets the gradient
            of this rank's queries, as a weight does in data-parallel training.
        block_mask: For the whole sequence, in blocks that divide those of the layouts.
        scale: Defaults to `head_dim ** -0.5`.
        enable_gqa: Lets `heads` be a multiple of `key_heads`.
        return_lse: Also return the log-sum-exp of each of this rank's rows.
        mask_mod: Sees positions in the whole sequence.
        dropout_p: The probability of zeroing each weight.
        cu_seq: The boundaries of packed documents in the whole sequence, as `varlen_attn` takes
            them, for a batch of one. Queries then attend only within their document.
        layout: Which tokens each rank holds. By default, equally long runs in the order of ranks.
        key_layout: The same for keys and values, if it differs.
        group: Defaults to all ranks.
        steps: The most parts that other ranks' keys arrive in. More take less memory.

    Returns:
        The output for this rank's queries, or a pair of it and their LSE.
    """
    dropout_p = 0.0 if type(dropout_p) is type(NO_DROPOUT) else dropout_p
    inputs = query, key, value, score_mod, block_mask, mask_mod, scale, enable_gqa
    request = _Request(*inputs, dropout_p, cu_seq, layout, key_layout, steps)
    group = member_group(NAME, group)
    if torch.compiler.is_dynamo_compiling():
        mods, rest = _prepare(request, group)
        results = call_traced(NAME, mods, query.device, (*rest, False), NAME)
    else:
        with agreement(NAME, [group]) as facts:
            mods, rest = _prepare(request, group)
            is_real = not torch.compiler.is_compiling()
            arguments = arguments_for(*trace(mods, query.device), *rest, is_real)
            _require_plain(*arguments.captures)
            facts["the number of masks"] = (mods.mask is not None) + (mods.extra_mask is not None)
            facts["whether there is a score_mod"] = mods.score is not None
            facts.update(facts_of(Call(arguments)) if is_real else {})
            tensors = query, key, value, *arguments.captures
            facts["whether any input needs a gradient"] = needs_grad(*tensors)
            facts["whether key or value needs a gradient"] = needs_grad(key, value)
        results = operator(*arguments)
    return (results[0], results[1]) if return_lse else results[0]


class _Request(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: ScoreMod | None
    block_mask: Any
    mask_mod: MaskMod | None
    scale: float | None
    enable_gqa: bool
    dropout_p: float
    cu_seq: Tensor | None
    layout: SequenceLayout | None
    key_layout: SequenceLayout | None
    steps: int | None


def _prepare(request: _Request, group: dist.ProcessGroup) -> tuple[Mods, tuple[Any, ...]]:
    """Checks a call without communicating. Gives what to trace, and `arguments_for` the rest."""
    query, key, value, scale = _local_tensors(request)
    layout, cu_seq = request.layout, request.cu_seq
    key_layout = layout if request.key_layout is None else request.key_layout
    queries = _whole_length("layout", layout, "query", query, group)
    keys = _whole_length("key_layout", key_layout, "key", key, group)

    whole = _stand_in(query, queries), _stand_in(key, keys), _stand_in(value, keys)
    masks = request.block_mask, request.mask_mod
    mods, arguments = prepare(*whole, request.score_mod, *masks, scale, request.enable_gqa)
    states, query_block, key_block = arguments[4:7]
    if states is not None:
        _require_whole_blocks("layout", layout, query, query_block, group)
        _require_whole_blocks("key_layout", key_layout, key, key_block, group)
    if cu_seq is not None:
        _require_documents(cu_seq, whole[0], whole[1], states)

    # Only stand-ins. The operator puts each step's own in their places.
    at = Positions(*[query.new_empty(2, dtype=torch.int32) for _ in range(4)])
    if cu_seq is None:
        mods = reindexed(mods, lambda b, h, q, k: (b, h, at.queries[q].long(), at.keys[k].long()))
    else:
        mods = reindexed(mods, lambda b, h, q, k: (b * 0, h, *_in_documents(at, b, q, k)))

    steps = None if request.steps is None else positive_size(NAME, "steps", request.steps)
    seed = dropout_seed(query) if request.dropout_p > 0 else None
    local = query, key, value, scale, states, query_block, key_block, seed, float(request.dropout_p)
    layouts = [None if x is None else x._numbers for x in (layout, key_layout)]
    return mods, (*at, *local, cu_seq, *layouts, keys, steps, group.group_name)


def _in_documents(at: Positions, b: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel counts the tokens of document `b` from its first."""
    return at.queries[at.query_starts[b] + q].long(), at.keys[at.key_starts[b] + k].long()


def _local_tensors(request: _Request) -> tuple[Tensor, Tensor, Tensor, float]:
    """The query, the key and the value as the kernels take them, and the scale."""
    tensors = request.query, request.key, request.value
    require_tensors(NAME, ("query", "key", "value"), *tensors)
    _require_plain(*tensors)
    check_options(False, None, request.dropout_p)
    _, arguments = prepare(*tensors, None, None, None, request.scale, request.enable_gqa)
    query, key, value, scale = arguments[:4]
    return query, key, value, float(scale)


def _require_plain(*tensors: Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling():
        refuse_transformed(NAME, *tensors)
    if has_dtensor(*tensors):
        raise TypeError(
            f"{NAME}: inputs and captures must be plain tensors, got a DTensor. Pass an "
            "input's to_local(), and capture full_tensor()"
        )


def _whole_length(
    name: str, layout: SequenceLayout | None, of: str, tensor: Tensor, group: dist.ProcessGroup
) -> int:
    if layout is None:
        return tensor.size(2) * group.size()
    if not isinstance(layout, SequenceLayout):
        raise TypeError(f"{NAME}: {name} must be a SequenceLayout, got {type(layout).__name__}")
    layout._require_ranks(NAME, group)
    if tensor.size(2) != (length := layout.lengths[group.rank()]):
        raise ValueError(
            f"{NAME}: {of} must have the {length} tokens that the layout gives this rank, "
            f"got shape {list(tensor.shape)}"
        )
    return layout.length


def _require_whole_blocks(
    name: str, layout: SequenceLayout | None, tensor: Tensor, block: int, group: dist.ProcessGroup
) -> None:
    size = tensor.size(2) if layout is None else layout.block_size
    if size % block and (group.size() > 1 if layout is None else layout.length > size):
        raise ValueError(
            f"{NAME}: the block size of {name} must be a multiple of block_mask's, {block}, "
            f"got {size}. Pass mask_mod= instead, or another layout"
        )


def _require_documents(cu_seq: Tensor, query: Tensor, key: Tensor, states: Tensor | None) -> None:
    require_tensor(NAME, "cu_seq", cu_seq)
    if cu_seq.dtype not in _INDICES:
        raise wrong_dtype(NAME, "cu_seq", cu_seq.dtype, _INDICES)
    if cu_seq.device != query.device:
        raise on_another_device(NAME, "cu_seq", cu_seq, query.device)
    if cu_seq.dim() != 1 or cu_seq.size(0) == 0:
        raise ValueError(f"{NAME}: cu_seq must be [documents + 1], got shape {list(cu_seq.shape)}")
    if query.size(0) != 1 or query.size(2) != key.size(2):
        raise ValueError(
            f"{NAME}: cu_seq needs a batch of one, with as many keys as queries, got whole shapes "
            f"{list(query.shape)} and {list(key.shape)}"
        )
    if states is not None:
        raise ValueError(f"{NAME}: pass cu_seq or block_mask, got both. Pass mask_mod= instead")


def _stand_in(tensor: Tensor, length: int) -> Tensor:
    """Has the shape of the whole sequence, and takes no memory."""
    return tensor.new_empty(()).expand(*tensor.shape[:2], length, tensor.size(3))
