"""Attention over a sequence whose tokens are spread over the ranks of a process group.

Queries stay where they are, and meet the keys a step at a time. The modifications are traced once,
reading positions from two captured tensors, so every rank and step runs the same program.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchkeel._arguments import positive_size, require_tensors
from torchkeel._library import has_dtensor, needs_grad, never_traced, refuse_transformed
from torchkeel.attention import _operators
from torchkeel.attention._attention import check_options, explain, prepare
from torchkeel.attention._autograd import saveable
from torchkeel.attention._block_lists import block_count
from torchkeel.attention._block_mask import DEFAULT_BLOCK_SIZE, BlockMask
from torchkeel.attention._tracer import MaskMod, ScoreMod, trace

from ._agreement import agreement, member_group
from ._exchange import Exchange, Step
from ._layout import SequenceLayout
from ._parts import describe_attention, reindexed
from ._softmax import RunningSoftmax

_OPERATOR = "context_parallel_attention"
# A step reads and writes the float32 output once, which this many keys make a few per cent of it.
_KEYS_PER_STEP = 32768
# Nothing hides the first gather, so it should be a small part of the whole.
_FEWEST_STEPS = 4

_contiguous_layout = functools.lru_cache(maxsize=16)(SequenceLayout.contiguous)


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
    dropout_p: float = 0.0,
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
        layout: Which tokens each rank holds. By default, equally long runs in the order of ranks.
        key_layout: The same for keys and values, if it differs.
        group: Defaults to all ranks.
        steps: The most parts that the keys are gathered in. More take less memory.

    Returns:
        The output for this rank's queries, or a pair of it and their LSE.
    """
    arguments = query, key, value, score_mod, block_mask, mask_mod, scale, enable_gqa
    output, lse = _attend(_Request(*arguments, dropout_p, layout, key_layout, steps), group)
    return (output, lse) if return_lse else output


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
    layout: SequenceLayout | None
    key_layout: SequenceLayout | None
    steps: int | None


class _Plan(NamedTuple):
    """All of a call but the tensors that autograd tracks."""

    program: str
    key_positions: int | None  # The number of the capture that each step replaces with its own.
    scale: float
    states: Tensor | None  # This rank's rows of the block mask.
    block_size: tuple[int, int]
    seeds: Tensor | None  # A row for each step.
    dropout_p: float
    key_layout: SequenceLayout
    width: int  # How many tokens a rank sends in a step.
    group: dist.ProcessGroup

    def exchange(self, key: Tensor, value: Tensor) -> Exchange:
        return Exchange(key, value, self.key_layout, self.width, self.group)

    def inputs(self, step: Step, captures: list[Tensor], *tensors: Tensor) -> tuple[Any, ...]:
        """The arguments that the forward and the backward operator start with."""
        captures, states = captures.copy(), self.states
        if self.key_positions is not None:
            captures[self.key_positions] = step.positions
        if states is not None:
            states = _blocks_at(states, 3, step.positions, self.block_size[1])
        return self.program, captures, *tensors, self.scale, states, *self.block_size

    def dropout(self, step: Step) -> tuple[Tensor | None, float]:
        return None if self.seeds is None else self.seeds[step.number], self.dropout_p


@never_traced
def _attend(request: _Request, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    group = member_group(_OPERATOR, group)
    with agreement(_OPERATOR, [group]) as facts:
        plan, tensors = _plan(request, group, facts)
    results: tuple[Tensor, Tensor] = _Attention.apply(plan, *tensors)
    return results


def _plan(
    request: _Request, group: dist.ProcessGroup, facts: dict[str, Any]
) -> tuple[_Plan, list[Tensor]]:
    """Checks a call without communicating. The tensors are query, key, value and the captures."""
    query, key, value, scale = _local_tensors(request)
    device, rank = query.device, group.rank()
    layout = _checked_layout("layout", request.layout, "query", query, group)
    key_layout = request.layout if request.key_layout is None else request.key_layout
    key_layout = _checked_layout("key_layout", key_layout, "key", key, group)

    whole = _stand_in(query, layout), _stand_in(key, key_layout), _stand_in(value, key_layout)
    masks = request.block_mask, request.mask_mod
    mods, arguments = prepare(*whole, request.score_mod, *masks, scale, request.enable_gqa)
    facts.update(describe_attention(mods, arguments, request.dropout_p))
    states, query_block, key_block = arguments[4:]
    queries, keys = layout._positions(rank, device), key_layout._positions(rank, device)
    if states is not None:
        _require_whole_blocks("layout", layout, query_block)
        _require_whole_blocks("key_layout", key_layout, key_block)
        states = _blocks_at(states, 2, queries, query_block)
    mods = reindexed(mods, lambda b, h, q, k: (b, h, queries[q].long(), keys[k].long()))
    program, captures = trace(mods, device)
    tensors = [query, key, value, *captures]
    _require_plain(tensors)

    width = _width(key_layout, request.steps, key_block)
    seeds = None
    if request.dropout_p > 0:
        steps = block_count(max(*key_layout.lengths, 1), width)
        # Ranks are often seeded alike, and must still drop different pairs.
        seeds = torch.randint(2**32, (steps, 2), device=device) + rank
    facts.update({"layout": layout, "key_layout": key_layout, "steps": request.steps})
    facts["whether any input needs a gradient"] = needs_grad(*tensors)
    facts["whether key or value needs a gradient"] = needs_grad(key, value)
    key_positions = next((n for n, capture in enumerate(captures) if capture is keys), None)
    options = scale, states, (query_block, key_block), seeds, float(request.dropout_p)
    return _Plan(program, key_positions, *options, key_layout, width, group), tensors


def _local_tensors(request: _Request) -> tuple[Tensor, Tensor, Tensor, float]:
    """The query, the key and the value as the kernels take them, and the scale."""
    tensors = request.query, request.key, request.value
    require_tensors(_OPERATOR, ("query", "key", "value"), *tensors)
    _require_plain(list(tensors))
    check_options(False, None, request.dropout_p)
    _, arguments = prepare(*tensors, None, None, None, request.scale, request.enable_gqa)
    query, key, value, scale = arguments[:4]
    explain(query, key, value, enable_gqa=True)  # The kernels' own checks, with no launch.
    return query, key, value, float(scale)


def _require_plain(tensors: list[Tensor]) -> None:
    refuse_transformed(_OPERATOR, *tensors)
    if has_dtensor(*tensors):
        raise TypeError(
            f"{_OPERATOR}: inputs and captures must be plain tensors, got a DTensor. Pass an "
            "input's to_local(), and capture full_tensor()"
        )


def _checked_layout(
    name: str, layout: SequenceLayout | None, of: str, tensor: Tensor, group: dist.ProcessGroup
) -> SequenceLayout:
    if layout is None:
        return _contiguous_layout(tensor.size(2) * group.size(), group.size())
    if not isinstance(layout, SequenceLayout):
        got = type(layout).__name__
        raise TypeError(f"{_OPERATOR}: {name} must be a SequenceLayout, got {got}")
    layout._require_ranks(_OPERATOR, group)
    if tensor.size(2) != (length := layout.lengths[group.rank()]):
        raise ValueError(
            f"{_OPERATOR}: {of} must have the {length} tokens that the layout gives this rank, "
            f"got shape {list(tensor.shape)}"
        )
    return layout


def _require_whole_blocks(name: str, layout: SequenceLayout, block: int) -> None:
    if layout.block_size % block and len(layout.owners) > 1:
        raise ValueError(
            f"{_OPERATOR}: the block size of {name} must be a multiple of block_mask's, {block}, "
            f"got {layout.block_size}. Pass mask_mod= instead, or another layout"
        )


def _stand_in(tensor: Tensor, layout: SequenceLayout) -> Tensor:
    """Has the shape of the whole sequence, and takes no memory."""
    return tensor.new_empty(()).expand(*tensor.shape[:2], layout.length, tensor.size(3))


def _blocks_at(states: Tensor, dim: int, positions: Tensor, block: int) -> Tensor:
    return states.index_select(dim, positions[::block] // block)


def _width(layout: SequenceLayout, steps: int | None, mask_block: int) -> int:
    if steps is None:
        steps = max(block_count(layout.length, _KEYS_PER_STEP), min(layout.ranks, _FEWEST_STEPS))
    else:
        steps = positive_size(_OPERATOR, "steps", steps)
    # Whole tiles of neighbouring keys are what range analysis can skip.
    unit = mask_block or math.gcd(layout.block_size, DEFAULT_BLOCK_SIZE)
    return block_count(max(*layout.lengths, 1), steps * unit) * unit


class _Attention(torch.autograd.Function):
    """Saves only this rank's keys and values. The backward pass gathers the others again."""

    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, query: Tensor, key: Tensor, value: Tensor, *captures: Tensor
    ) -> tuple[Tensor, Tensor]:
        softmax = None
        for step, *gathered in plan.exchange(key, value):
            inputs = plan.inputs(step, list(captures), query, *gathered)
            output, lse, (residual,) = _operators.flex_attention(*inputs, *plan.dropout(step))
            if softmax is None:
                softmax = RunningSoftmax(output, lse, residual)
            else:
                softmax.add(output, lse, residual)
        assert softmax is not None
        output, lse, residual = softmax.results()
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(query, key, value, output, lse, residual, *map(saveable, captures))
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{_OPERATOR}: the second derivative is not implemented")
        plan: _Plan = ctx.plan
        query, key, value, output, lse, residual, *captures = ctx.saved_tensors
        _, _, for_key, for_value, *for_captures = ctx.needs_input_grad
        trainable = [number for number, needed in enumerate(for_captures) if needed]
        grad_output = torch.zeros_like(output) if grad_output is None else grad_output
        # Given the merged output and LSE, each step yields its keys' exact share of the gradients.
        merged = output, lse, [residual], grad_output, grad_lse
        totals = [torch.zeros_like(query, dtype=torch.float32)]
        totals += [torch.zeros_like(captures[number], dtype=torch.float32) for number in trainable]
        exchange = plan.exchange(key, value)
        for step, *gathered in exchange:
            inputs = plan.inputs(step, captures, query, *gathered)
            grad_query, grad_key, grad_value, *trained = _operators.flex_attention_backward(
                *inputs, *merged, *plan.dropout(step), trainable or None
            )
            if for_key or for_value:
                exchange.return_gradients(step, grad_key, grad_value)
            for total, share in zip(totals, (grad_query, *trained), strict=True):
                total.add_(share)
        returned = exchange.gradients() if for_key or for_value else [None, None]
        by_number = dict(zip(trainable, totals[1:], strict=True))
        # Autograd rounds each float32 total to the dtype of its input.
        return None, totals[0], *returned, *map(by_number.get, range(len(captures)))
