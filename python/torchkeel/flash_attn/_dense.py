"""Attention within a batch whose sequences have one length."""

from typing import Any

import torch
from torch import Tensor

from torchkeel._internals import has_autocast
from torchkeel._library import needs_dispatch
from torchkeel.attention import _dispatch
from torchkeel.attention._checks import checked_scale, name_fault
from torchkeel.attention._dense import TOKENS_FIRST, attend_dense
from torchkeel.attention._preparation import dropout_seed
from torchkeel.attention._scales import FLOAT8
from torchkeel.attention._tracer import Mods

from ._checks import DENSE, require_operands
from ._modifications import CAUSAL, PLAIN, modifications, needs_shift
from ._operands import autocast, with_qv
from ._options import NO_WINDOW, UNBOUNDED, Options
from ._probabilities import signed_probabilities

_NOT_PACKED = None, None, None, None, UNBOUNDED, UNBOUNDED


def attend(options: Options, q: Tensor, k: Tensor, v: Tensor) -> Any:
    op = options.op
    is_usual = options.is_plain and not options.deterministic
    if is_usual and not needs_dispatch(None, q, k, v):
        try:
            if has_autocast():
                _check(op, q, k, v)  # The cast would hide a wrong dtype.
                q, k, v = autocast(q, k, v)
            scale = checked_scale(op, options.scale, q.shape[3])
            return attend_dense(op, _mods(options, q, k), q, k, v, scale, TOKENS_FIRST).contiguous()
        except Exception:
            name_fault(_check, op, q, k, v)
            raise

    _check(op, q, k, v)
    q, k, v = autocast(q, k, v)
    options.require_fit(q, v, q.size(0))
    q, k, v = with_qv(options, q, k, v)
    seed = dropout_seed(q) if options.dropout_p > 0 else None
    scale = checked_scale(op, options.scale, q.shape[3])
    inputs = q, k, v, scale, None, 0, 0, seed, options.dropout_p
    results = _dispatch.attend(
        op,
        _mods(options, q, k),
        (*inputs, *_NOT_PACKED, True, options.deterministic),
        options.result_count(),
    )
    probabilities = None
    if options.wants_probabilities and seed is not None:
        probabilities = signed_probabilities(options, q, k, scale, seed)
    return options.returned(results, probabilities)


def _check(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    require_operands(op, q, k, v, DENSE, DENSE)
    if q.dtype in FLOAT8 or k.dtype in FLOAT8 or v.dtype in FLOAT8:
        raise NotImplementedError(
            f"{op}: float8 is implemented only in flash_attn_varlen_func and "
            "flash_attn_with_kvcache"
        )


def _mods(options: Options, q: Tensor, k: Tensor) -> Mods:
    window = options.window
    if options.is_plain and window == NO_WINDOW:
        return PLAIN
    queries, keys = q.shape[1], k.shape[1]
    if options.is_plain and window == (UNBOUNDED, 0) and queries == keys:
        return CAUSAL
    if not torch.compiler.is_compiling():  # There each comparison would be a guard on a length.
        window = _sides_that_hide_keys(window, queries, keys)
    shift = None
    if needs_shift(options, window) and queries != keys:
        shift = torch.full((), keys - queries, dtype=torch.int32, device=q.device)
    return modifications(options, window, shift)


def _sides_that_hide_keys(window: tuple[int, int], queries: int, keys: int) -> tuple[int, int]:
    """Programs often give the length for "no window", and a single query is causal as it is."""
    left, right = window
    return left if left < keys - 1 else UNBOUNDED, right if right < queries - 1 else UNBOUNDED
