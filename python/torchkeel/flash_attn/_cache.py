"""`flash_attn_with_kvcache`: rotate, append, attend.

A cache without a block table is a pool too, in which each row is one page.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel._arguments import checked_size, require_tensors
from torchkeel._internals import has_autocast
from torchkeel._library import WIDE_FLOATS, autocast_dtype, needs_dispatch, needs_grad
from torchkeel.attention import _formulas
from torchkeel.attention._append import store_tokens
from torchkeel.attention._checks import checked_scale, name_fault
from torchkeel.attention._decode import attend_to_cache
from torchkeel.attention._scales import FLOAT8
from torchkeel.attention._tracer import Mods

from . import _packed
from ._checks import (
    DENSE,
    PACKED,
    PAGED,
    require_indices,
    require_operand,
    sequence_count,
    wrong_layout,
)
from ._forward_only import forward_only
from ._modifications import modifications, needs_shift
from ._operands import query_for_cache, scales_of, with_qv
from ._options import NO_WINDOW, UNBOUNDED, Options
from ._rotation import rotated, rotation_by

_MOST_DECODED_QUERIES = 8  # As in src/attention. Tiles of many rows serve more queries better.
_MOST_SPLITS = 1024
_INT32 = torch.iinfo(torch.int32)
_WRONG_PAGE = -2  # The kernels report it as a fault, whereas -1 means "evicted".


class Cache(NamedTuple):
    """As the user gives it."""

    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None
    batch_idx: Tensor | None
    leftpad: Tensor | None
    block_table: Tensor | None


class NewTokens(NamedTuple):
    k: Any
    v: Any
    cu_seqlens: Tensor | None


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    interleaved: bool
    seqlens: Tensor | None  # The new tokens' first positions, if they are not the cache's lengths.


class _Pool(NamedTuple):
    """As the kernels take it. Without a table, sequence `b` is all of page `b`."""

    k: Tensor
    v: Tensor
    lengths: Tensor
    table: Tensor | None

    def page_table(self) -> Tensor:
        if self.table is not None:
            return self.table
        pages = torch.arange(self.lengths.size(0), dtype=torch.int32, device=self.k.device)
        return pages.unsqueeze(1)


def attend(
    options: Options,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    cache: Cache,
    new: NewTokens,
    rotary: Rotary,
    splits: int,
) -> Any:
    op = options.op
    splits = min(checked_size(op, "num_splits", splits), _MOST_SPLITS)
    appends = new.k is not None or new.v is not None
    rotates = rotary.cos is not None or rotary.sin is not None
    if rotates and not appends:
        raise ValueError(f"{op}: rotary_cos and rotary_sin need new keys k and values v, got None")
    added = (*new, rotary.cos, rotary.sin, rotary.seqlens) if appends else ()
    if cu_seqlens_q is None and (pool := _plain_pool(options, q, cache, added)):
        try:
            if appends:
                _require_step(options, q, cache, pool)
                if rotates:
                    q, new = _rotate(options, q, None, new, rotary, pool.lengths)
                pool = _append(options, pool, new)
            return _decode(options, q, pool, splits)[0]
        except Exception:
            name_fault(_checked_operands, options, q, None, cache, new, rotary)
            raise

    q, pool, new = _checked_operands(options, q, cu_seqlens_q, cache, new, rotary)

    def run() -> Any:
        query, tokens, keys = q, new, pool
        if rotates:
            query, tokens = _rotate(options, q, cu_seqlens_q, new, rotary, pool.lengths)
        if appends:
            keys = _append(options, pool, tokens)
        if cache.leftpad is not None:
            keys = _without_left_padding(keys, cache.leftpad)
        query, k, v = with_qv(options, query, keys.k, keys.v)
        keys = _Pool(k, v, keys.lengths, keys.table)
        if cu_seqlens_q is not None:
            return options.returned(_prefill(options, query, cu_seqlens_q, keys))
        if _suits_decoding(options, q.size(1)):
            return options.returned(_decode(options, query, keys, splits))
        return options.returned(_prefill_evenly(options, query, keys))

    read = q, cache.k, cache.v, new.k, new.v, rotary.cos, rotary.sin, *options.read_tensors()
    return forward_only(op, run, *read) if needs_grad(*read) else run()


def _plain_pool(options: Options, q: Tensor, cache: Cache, added: Sequence[Any]) -> _Pool | None:
    """None unless the operators can take the call as it is, and do the checks."""
    k, v, lengths, batch_idx, leftpad, table = cache
    if not options.is_plain or batch_idx is not None or leftpad is not None or has_autocast():
        return None
    if needs_dispatch(None, q, k, v, lengths, table, *added) or needs_grad(q, k, v, *added):
        return None
    if not isinstance(lengths, Tensor) or q.ndim != 4 or q.size(1) != 1 or q.dtype in FLOAT8:
        return None
    return _Pool(k, v, lengths, table)


def _require_step(options: Options, q: Tensor, cache: Cache, pool: _Pool) -> None:
    """What only `decode` would find wrong with a plain call, after the cache has been written."""
    _require_fit(options.op, q, cache)
    checked_scale(options.op, options.scale, 1)
    batch = q.size(0)
    k, _, lengths, table = pool
    fits = lengths.size(0) == batch and lengths.dtype is torch.int32
    fits &= k.size(0) >= batch if table is None else table.dtype is torch.int32
    if not fits or q.device != k.device or q.dtype not in WIDE_FLOATS:
        require_operand(options.op, "q", q, DENSE, q)
        _checked_pool(options.op, cache, q, batch)


def _checked_operands(
    options: Options,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    cache: Cache,
    new: NewTokens,
    rotary: Rotary,
) -> tuple[Tensor, _Pool, NewTokens]:
    op = options.op
    require_operand(op, "q", q, DENSE if cu_seqlens_q is None else PACKED, q)
    batch = q.size(0)
    if cu_seqlens_q is not None:
        batch = sequence_count(op, "cu_seqlens_q", cu_seqlens_q, q.device)
    pool = _checked_pool(op, cache, q, batch)
    q = query_for_cache(q, cache.k)
    _require_fit(op, q, cache)
    options.require_fit(q, cache.v, batch)
    checked_scale(op, options.scale, 1)  # Before the cache is written.
    if new.k is not None or new.v is not None:
        new = _checked_tokens(options, new, q, cache, batch)
    if rotary.cos is not None or rotary.sin is not None:
        require_tensors(op, ("rotary_cos", "rotary_sin"), rotary.cos, rotary.sin)
    return q, pool, new


def _checked_pool(op: str, cache: Cache, q: Tensor, batch: int) -> _Pool:
    k, v, seqlens, batch_idx, leftpad, table = cache
    device = q.device
    require_operand(op, "k_cache", k, DENSE if table is None else PAGED, q)
    require_operand(op, "v_cache", v, DENSE if table is None else PAGED, q)
    capacity = k.size(1)
    if leftpad is not None:
        require_indices(op, "cache_leftpad", leftpad, device, batch)
    if table is not None:
        if batch_idx is not None or leftpad is not None:
            raise ValueError(f"{op}: block_table takes neither cache_batch_idx nor cache_leftpad")
        require_indices(op, "block_table", table, device, batch, "pages of a sequence")
        capacity *= table.size(1)
    elif batch_idx is not None:
        require_indices(op, "cache_batch_idx", batch_idx, device, batch)
        table = batch_idx.unsqueeze(1)
    elif k.size(0) < batch:
        raise ValueError(
            f"{op}: k_cache must have a row for each of {batch} sequences, got {k.size(0)}"
        )

    if isinstance(seqlens, Tensor):
        require_indices(op, "cache_seqlens", seqlens, device, batch)
        return _Pool(k, v, seqlens, table)
    length = capacity if seqlens is None else checked_size(op, "cache_seqlens", seqlens)
    if length > capacity:
        raise ValueError(f"{op}: cache_seqlens must be at most {capacity}, got {length}")
    return _Pool(k, v, torch.full((batch,), length, dtype=torch.int32, device=device), table)


def _require_fit(op: str, q: Tensor, cache: Cache) -> None:
    """The kernels check this too, but only after the cache has been written."""
    pages, page_size, key_heads, head_dim = cache.k.shape
    if cache.v.shape[:3] != cache.k.shape[:3]:
        raise wrong_layout(op, "v_cache", cache.v, (pages, page_size, key_heads, "value_dim"))
    if q.size(-1) != head_dim or key_heads == 0 or q.size(-2) % key_heads != 0:
        raise ValueError(
            f"{op}: q must have a multiple of {key_heads} heads of dimension {head_dim}, "
            f"like k_cache, got shape {list(q.shape)}"
        )
    if cache.k.dtype != cache.v.dtype or cache.k.dtype not in (q.dtype, *FLOAT8):
        raise ValueError(
            f"{op}: q, k_cache and v_cache must have one dtype, but for a float8 cache, "
            f"got {q.dtype}, {cache.k.dtype} and {cache.v.dtype}"
        )


def _checked_tokens(
    options: Options, new: NewTokens, q: Tensor, cache: Cache, batch: int
) -> NewTokens:
    op, is_packed = options.op, new.cu_seqlens is not None
    if cache.seqlens is None:
        raise ValueError(f"{op}: appending k and v needs cache_seqlens, got None")
    if is_packed:
        require_indices(op, "cu_seqlens_k_new", new.cu_seqlens, q.device, batch + 1)
    tokens = []
    for name, tensor, pool in ("k", new.k, cache.k), ("v", new.v, cache.v):
        require_operand(op, name, tensor, PACKED if is_packed else DENSE, q)
        rows = [new.k.size(0)] if is_packed else [batch, new.k.size(1)]
        if list(tensor.shape) != [*rows, *pool.shape[2:]]:
            raise wrong_layout(op, name, tensor, (*rows, *pool.shape[2:]))
        quantizes = pool.dtype in FLOAT8 and tensor.dtype not in FLOAT8  # The kernel does that.
        tokens.append(
            tensor.to(pool.dtype) if autocast_dtype(q) and pool.dtype not in FLOAT8 else tensor
        )
        if tokens[-1].dtype != pool.dtype and not quantizes:
            raise ValueError(
                f"{op}: {name} must be {pool.dtype}, like the cache, got {tensor.dtype}"
            )
    return NewTokens(tokens[0], tokens[1], new.cu_seqlens)


def _rotate(
    options: Options,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    new: NewTokens,
    rotary: Rotary,
    lengths: Tensor,
) -> tuple[Tensor, NewTokens]:
    op, interleaved = options.op, rotary.interleaved
    tables = rotary.cos, rotary.sin, lengths if rotary.seqlens is None else rotary.seqlens
    # flash-attn puts all the queries at the first new position unless their order matters.
    advances = options.window != NO_WINDOW or options.chunk != 0
    q = rotated(q, rotation_by(op, *tables, cu_seqlens_q, interleaved, advances=advances))
    k = rotated(new.k, rotation_by(op, *tables, new.cu_seqlens, interleaved))
    return q, NewTokens(k, new.v, new.cu_seqlens)


def _append(options: Options, pool: _Pool, new: NewTokens) -> _Pool:
    table = None if pool.table is None else _as_int32(pool.table)
    books = _as_int32(pool.lengths), table
    lengths = store_tokens(*new, pool.k, pool.v, *books, *options.descales[1:])
    return _Pool(pool.k, pool.v, lengths, pool.table)


def _as_int32(indices: Tensor) -> Tensor:
    """A value that is out of range stays so, instead of wrapping into it."""
    return indices if indices.dtype == torch.int32 else indices.clamp(_INT32.min, _INT32.max).int()


def _without_left_padding(pool: _Pool, leftpad: Tensor) -> _Pool:
    """Pages of one token can start anywhere. A mask would let a NaN in the padding through."""
    rows, capacity = pool.k.shape[:2]
    row = pool.page_table().long()
    positions = leftpad.unsqueeze(1) + torch.arange(capacity, device=leftpad.device)
    exists = (positions >= 0) & (positions < capacity) & (row >= 0) & (row < rows)
    table = torch.where(exists, row * capacity + positions, _WRONG_PAGE).masked_fill(row == -1, -1)
    k, v = (x.flatten(0, 1).unsqueeze(1) for x in pool[:2])
    return _Pool(k, v, pool.lengths - leftpad, table)


def _suits_decoding(options: Options, queries: int) -> bool:
    """Without causality, `decode` refuses to show a modification a query before the first key."""
    if queries == 1 or options.window[1] == 0:
        return queries <= _MOST_DECODED_QUERIES
    has_mods = options.score_mod is not None or options.mask_mod is not None
    reads_positions = has_mods or needs_shift(options, options.window)
    return queries <= _MOST_DECODED_QUERIES and not reads_positions


def _decode(options: Options, q: Tensor, pool: _Pool, splits: int) -> Sequence[Tensor]:
    batch, queries, _, head_dim = q.shape
    scale = checked_scale(options.op, options.scale, head_dim)
    k, v, lengths, table = pool
    if table is None and k.size(0) != batch:
        k, v = k[:batch], v[:batch]
    mods = modifications(options, (options.window[0], UNBOUNDED), None)
    causal = queries == 1 or options.window[1] == 0
    arguments = q, k, v, lengths, table, scale, splits, causal, True, *scales_of(options)
    return attend_to_cache(options.op, mods, *arguments, options.result_count())


def _prefill_evenly(options: Options, q: Tensor, pool: _Pool) -> Sequence[Tensor]:
    rows = q.shape[:2]
    starts = torch.arange(rows[0] + 1, device=q.device) * rows[1]
    output, *statistics = _prefill(options, q.flatten(0, 1), starts, pool)
    by_sequence = [torch.unflatten(x, 1, rows).transpose(0, 1).contiguous() for x in statistics[:1]]
    return torch.unflatten(output, 0, rows), *by_sequence


def _prefill(options: Options, q: Tensor, starts: Tensor, pool: _Pool) -> Sequence[Tensor]:
    sequences = _packed.Sequences(starts, None, None, pool.lengths, pool.page_table())
    score_mod, mask_mod, _ = modifications(options, NO_WINDOW, None)
    # As in `decode`, the user's modifications too see a query's position in the cache.
    if score_mod is not None or mask_mod is not None:
        shift = _packed.shifts(sequences)
        score_mod = (
            None if score_mod is None else partial(_formulas.shifted_score, score_mod, shift)
        )
        mask_mod = None if mask_mod is None else partial(_formulas.shifted_mask, mask_mod, shift)
    scale = checked_scale(options.op, options.scale, q.size(-1))
    return _packed.run(
        options, q, pool.k, pool.v, sequences, Mods(score_mod, mask_mod), scale, None
    )
