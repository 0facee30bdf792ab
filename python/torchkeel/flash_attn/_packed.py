"""Attention within sequences of many lengths, packed end to end or held in pages."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel._internals import has_autocast
from torchkeel._library import needs_dispatch, needs_grad
from torchkeel.attention import _dispatch
from torchkeel.attention._checks import checked_scale, name_fault
from torchkeel.attention._preparation import dropout_seed
from torchkeel.attention._scales import FLOAT8
from torchkeel.attention._tracer import Mods

from ._checks import PACKED, PAGED, require_indices, require_operands, sequence_count
from ._forward_only import forward_only
from ._modifications import PLAIN, modifications, needs_shift
from ._operands import autocast, query_for_cache, scales_of, with_qv
from ._options import NO_WINDOW, Options
from ._probabilities import packed_probabilities


class Sequences(NamedTuple):
    """Where each sequence's tokens lie, in flash-attn's words."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor | None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    block_table: Tensor | None = None

    def query_counts(self) -> Tensor:
        return self.cu_seqlens_q.diff() if self.seqused_q is None else self.seqused_q

    def key_counts(self) -> Tensor:
        return self.key_starts().diff() if self.seqused_k is None else self.seqused_k

    def key_starts(self) -> Tensor:
        """With pages and lengths the kernels read none, so the queries' can stand in."""
        return self.cu_seqlens_q if self.cu_seqlens_k is None else self.cu_seqlens_k


def attend(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    longest: tuple[int | None, int | None],
) -> Any:
    """`longest` is `max_seqlen_q` and `max_seqlen_k`, which only size the probabilities."""
    op, is_paged = options.op, sequences.block_table is not None
    if _is_plain(options, q, k, v, sequences):
        try:
            scale = checked_scale(op, options.scale, q.size(2))
            inputs = _inputs(options, q, k, v, sequences, scale)
            return _dispatch.attend_plain(op, PLAIN, inputs, 1)[0].contiguous()
        except Exception:
            name_fault(_check, op, q, k, v, sequences)
            raise

    _check(op, q, k, v, sequences)
    if is_paged or k.dtype in FLOAT8:
        q = query_for_cache(q, k)
        options.require_fit(q, v, sequences.cu_seqlens_q.size(0) - 1)
        if needs_grad(*(read := (q, k, v, *options.read_tensors()))):
            return forward_only(op, partial(attend, options, q, k, v, sequences, longest), *read)
    else:
        q, k, v = autocast(q, k, v)
        options.require_fit(q, v, sequences.cu_seqlens_q.size(0) - 1)
    q, k, v = with_qv(options, q, k, v)

    scale = checked_scale(op, options.scale, q.size(2))
    seed = dropout_seed(q) if options.dropout_p > 0 else None
    shift = shifts(sequences) if needs_shift(options, NO_WINDOW) else None
    mods = modifications(options, NO_WINDOW, shift)
    results = run(options, q, k, v, sequences, mods, scale, seed)
    probabilities = None
    if options.wants_probabilities and seed is not None:
        if is_paged or k.dtype in FLOAT8 or sequences.seqused_q is not None:
            raise NotImplementedError(
                f"{op}: return_attn_probs with dropout takes no block_table, float8 or seqused_q"
            )
        starts = sequences.cu_seqlens_q, sequences.key_starts()
        counts = sequences.query_counts(), sequences.key_counts()
        probabilities = packed_probabilities(options, q, k, scale, seed, starts, counts, longest)
    return options.returned(results, probabilities)


def shifts(sequences: Sequences) -> Tensor:
    """The position of each sequence's first query among its keys."""
    return (sequences.key_counts() - sequences.query_counts()).int()


def run(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    mods: Mods,
    scale: float,
    seed: Tensor | None,
) -> Sequence[Tensor]:
    scales: Sequence[Tensor | None] = scales_of(options)
    if sequences.seqused_q is not None:
        scales = [x if x is None or x.dim() < 2 else x.repeat_interleave(2, 0) for x in scales]
        sequences = _with_unused_queries_apart(sequences, sequences.seqused_q)
        mods = Mods(
            None if mods.score is None else partial(_score_of_halves, mods.score),
            None if mods.mask is None else partial(_mask_of_halves, mods.mask),
        )
    inputs = *_inputs(options, q, k, v, sequences, scale, seed), *scales
    count, is_cache = options.result_count(), sequences.block_table is not None or k.dtype in FLOAT8
    if not is_cache or (options.score_mod is None and options.mask_mod is None):
        return _dispatch.attend(options.op, mods, inputs, count)
    # This way refuses a modification that captures a tensor which requires grad.
    results: Sequence[Tensor] = _dispatch.call_traced(
        "attend_to_pages", mods, q.device, (count, *inputs), options.op
    )
    return results


def _inputs(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    scale: float,
    seed: Tensor | None = None,
) -> tuple[Any, ...]:
    dense = q, k, v, scale, None, 0, 0, seed, options.dropout_p
    packing = sequences.cu_seqlens_q, sequences.key_starts(), *sequences[3:], *options.window
    return *dense, *packing, False, options.deterministic


def _is_plain(options: Options, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> bool:
    """Whether the kernel can take the call as it is, and do the checks."""
    cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, block_table = sequences
    if not options.is_plain or seqused_q is not None or has_autocast():
        return False
    if needs_dispatch(None, cu_seqlens_q, q, k, v, cu_seqlens_k, seqused_k, block_table):
        return False
    if k is None or k.dtype in FLOAT8:
        return False
    if block_table is None:
        return cu_seqlens_k is not None
    return (cu_seqlens_k is not None or seqused_k is not None) and not needs_grad(q, k, v)


def _check(op: str, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> None:
    require_operands(op, q, k, v, PACKED, PACKED if sequences.block_table is None else PAGED)
    device = q.device
    cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, block_table = sequences
    batch = sequence_count(op, "cu_seqlens_q", cu_seqlens_q, device)
    if cu_seqlens_k is not None or seqused_k is None or block_table is None:
        require_indices(op, "cu_seqlens_k", cu_seqlens_k, device, batch + 1)
    if seqused_q is not None:
        require_indices(op, "seqused_q", seqused_q, device, batch)
    if seqused_k is not None:
        require_indices(op, "seqused_k", seqused_k, device, batch)
    if block_table is not None:
        require_indices(op, "block_table", block_table, device, batch, "pages of a sequence")


def _with_unused_queries_apart(sequences: Sequences, used: Tensor) -> Sequences:
    """Splits sequence `b` in two: number `2 * b` has its used queries, and the next has no keys."""

    def in_turn(even: Tensor, odd: Tensor) -> Tensor:
        return torch.stack([even, odd], 1).flatten(0, 1)

    def split_at(starts: Tensor, middles: Tensor) -> Tensor:
        return torch.cat([in_turn(starts[:-1], middles), starts[-1:]])

    query_starts, key_starts = sequences.cu_seqlens_q, sequences.key_starts()
    lengths, table = sequences.seqused_k, sequences.block_table
    return Sequences(
        split_at(query_starts, query_starts[:-1] + used),
        split_at(key_starts, key_starts[1:]),
        seqused_k=None if lengths is None else in_turn(lengths, torch.zeros_like(lengths)),
        block_table=None if table is None else in_turn(table, table),
    )


def _score_of_halves(mod: Any, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Any:
    return mod(score, b // 2, h, q, k)


def _mask_of_halves(mod: Any, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Any:
    return mod(b // 2, h, q, k)
