"""`flex_attention` and `explain`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._library import has_dtensor, needs_dispatch

from ._block_mask import BlockMask
from ._checks import name_fault
from ._dense import attend_dense
from ._dispatch import attend, attend_plain
from ._explanation import Call, Explanation
from ._operators import completed
from ._precision import Precision, with_precision
from ._preparation import (
    NO_DROPOUT,
    Constant,
    arranged,
    check_operands,
    check_options,
    dropout_seed,
    prepare,
)
from ._tracer import MaskMod, ScoreMod, trace

FlexKernelOptions = dict[str, Any]  # They tune torch's kernels, so any key is taken and ignored.


class AuxRequest(NamedTuple):
    """What `flex_attention` should return besides its output."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """The answer to an `AuxRequest`. What was not asked for is None."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = NO_DROPOUT,
    precision: Precision = None,
) -> Any:
    """Computes `softmax(score_mod(scale * query @ key.mT)) @ value` over the pairs that are kept.

    Args:
        query: `[batch, heads, queries, head_dim]`.
        key: `[batch or 1, key_heads, keys, head_dim]`.
        value: `[batch or 1, key_heads, keys, value_dim]`.
        score_mod: `(score, b, h, q, k) -> score`. It sees the scaled score.
        block_mask: From `create_block_mask` or `BlockMask.from_kv_blocks`, ours or torch's.
        scale: Defaults to `head_dim ** -0.5`.
        enable_gqa: Lets `heads` be a multiple of `key_heads`.
        return_lse: Also return each row's natural log-sum-exp, which is differentiable.
        kernel_options: Ignored. They tune torch's Triton kernels.
        return_aux: Which of the log-sum-exp and each row's greatest modified score to return in an
            `AuxOutput`. The greatest scores have no gradient.
        mask_mod: `(b, h, q, k) -> bool`, true where a pair is kept. It needs no block mask. With
            one, a pair must be kept by both.
        dropout_p: The probability of zeroing each weight, drawn from torch's generator. It applies
            whenever it is not 0, so pass 0 for evaluation.
        precision: `"8bit"` lets Hopper multiply in 8 bits, which is faster on long sequences and
            changes the output by about 4%. There are then no gradients.

    Returns:
        The output, `[batch, heads, queries, value_dim]`, or a pair of it and the LSE or the
        `AuxOutput`. A row with no kept pair has a zero output and an LSE of -inf.
    """
    inputs = query, key, value, score_mod, block_mask, mask_mod, scale, enable_gqa
    if type(dropout_p) is Constant:
        dropout_p = 0.0
    is_usual = return_aux is None and not return_lse and type(dropout_p) is float
    is_usual = is_usual and precision is None
    if is_usual and not needs_dispatch(None, query, key, value) and not dropout_p:
        try:
            mods, arguments = arranged(*inputs)
            if arguments[4] is None:
                return attend_dense("flex_attention", mods, *arguments[:4])
            return attend_plain("flex_attention", mods, arguments, 1)[0]
        except Exception:
            name_fault(check_operands, query, key, value, score_mod, mask_mod)
            raise
    if has_dtensor(query, key, value):
        from ._parallel.sharded_attention import sharded_attention  # DTensor takes seconds.

        results = sharded_attention(inputs, return_lse, return_aux, dropout_p, precision)
    else:
        check_options(return_lse, return_aux, dropout_p)
        mods, arguments = prepare(*inputs)
        if dropout_p > 0:
            arguments += dropout_seed(query), float(dropout_p)
        if precision is not None:
            arguments = with_precision("flex_attention", precision, arguments)
        if return_aux is None:
            count = 2 if return_lse else 1
        else:
            count = 3 if return_aux.max_scores else 2
        results = attend("flex_attention", mods, arguments, count)
    if return_aux is not None:
        output, lse, *max_scores = results
        return output, AuxOutput(lse if return_aux.lse else None, *max_scores)
    return (results[0], results[1]) if return_lse else results[0]


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = 0.0,
    precision: Precision = None,
) -> Explanation:
    """The back end, the simplified program and the tiles that `flex_attention` would run."""
    check_options(return_lse, return_aux, dropout_p)
    mods, arguments = prepare(query, key, value, score_mod, block_mask, mask_mod, scale, enable_gqa)
    traced = trace(mods, query.device)
    seed = query.new_empty(2, dtype=torch.int64) if dropout_p > 0 else None
    arguments = completed((*arguments, seed, float(dropout_p)))
    if precision is not None:
        arguments = with_precision("flex_attention", precision, arguments)
    backend, program, decodes = _native.call(_native.ops._explain_attention, *traced, *arguments)
    shape = query.size(0), query.size(1), query.size(2), key.size(2)
    call = Call(*traced, shape, arguments[4], arguments[5:7])
    wants_max = return_aux is not None and return_aux.max_scores
    return Explanation(backend, program, call, decodes and not wants_max)
