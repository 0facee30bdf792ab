"""Sequences of many lengths packed end to end, as one long sequence under a mask."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel._arguments import require_tensor, require_tensors, wrong_dtype

from ._attention import flex_attention
from ._checks import on_another_device, require_mods
from ._dispatch import rename
from ._tracer import MaskMod, ScoreMod

_INTS: tuple[type[Any], ...] = int, torch.SymInt, numbers.Integral
_INDEX_DTYPES = torch.int32, torch.int64
# Positions are int32, so a wider window is none. Adding it to one could wrap.
_WIDEST_WINDOW = 2**32


class _Packing(NamedTuple):
    """Where a query's sequence lies.

    Everything is looked up by the query, even for a key, since only pairs within a sequence are
    kept. The sequence's start then cancels in `q - k`, and the compiler still sees a distance.
    """

    sequences: Tensor  # Of each query. Those after the last sequence get the next number.
    query_starts: Tensor
    key_starts: Tensor
    key_lengths: Tensor | None

    def indices(self, h: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What a modification sees."""
        b = self.sequences[q].long()
        return b, h, q - self.query_starts[b], k - self.key_starts[b]

    def keeps(self, q: Tensor, k: Tensor, left: int, right: int) -> Tensor:
        # A load clamps its index, so a query after the last sequence has an empty range of keys.
        b = self.sequences[q].long()
        start, end = self.key_starts[b].long(), self.key_starts[b + 1].long()
        if self.key_lengths is not None:
            end = torch.minimum(end, start + self.key_lengths[b])
        keep = (start <= k) & (k < end)
        diagonal = q + (end - self.query_starts[b + 1])  # The last query faces the last key.
        if 0 <= left <= _WIDEST_WINDOW:
            keep = keep & (diagonal - left <= k)
        if 0 <= right <= _WIDEST_WINDOW:
            keep = keep & (k <= diagonal + right)
        return keep


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None = None,
    max_q: int | None = None,
    max_k: int | None = None,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """`flex_attention` within each of the sequences that are packed along the first dimension.

    Args:
        query: `[queries, heads, head_dim]`.
        key: `[keys, key_heads, head_dim]`.
        value: `[keys, key_heads, value_dim]`.
        cu_seq_q: Int32 or int64 `[sequences + 1]`: 0, and then the end of each sequence's queries.
        cu_seq_k: The same for the keys. Defaults to `cu_seq_q`.
        max_q: Ignored.
        max_k: Ignored.
        return_aux: `AuxRequest(lse=True)` also returns the log-sum-exp, `[heads, queries]`.
        scale: Defaults to `head_dim ** -0.5`.
        window_size: How many keys a query sees before and after its own, or -1 for all, with the
            ends of the queries and the keys aligned. `(-1, 0)` is causal.
        enable_gqa: Lets `heads` be a multiple of `key_heads`.
        seqused_k: `[sequences]`: how many of each sequence's keys count.
        score_mod: `(score, b, h, q, k) -> score`, where `b` is the sequence's number, and `q` and
            `k` are positions within it.
        mask_mod: `(b, h, q, k) -> bool`, with the same indices.
        dropout_p: The probability of zeroing each weight.

    Returns:
        The output, `[queries, heads, value_dim]`, or a pair of it and the LSE. Queries after the
        last sequence get zeros.
    """
    cu_seq_k = cu_seq_q if cu_seq_k is None else cu_seq_k
    _check_tensors(query, key, value)
    _check_options(return_aux, window_size, score_mod, mask_mod)
    packing = _pack(query, cu_seq_q, cu_seq_k, seqused_k)

    def packed_score(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if score_mod is None else score_mod(score, *packing.indices(h, q, k))

    def packed_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        keep = packing.keeps(q, k, *window_size)
        return keep if mask_mod is None else keep & mask_mod(*packing.indices(h, q, k))

    wants_lse = return_aux is not None and bool(return_aux.lse)
    try:
        results = flex_attention(
            query.transpose(0, 1).unsqueeze(0),
            key.transpose(0, 1).unsqueeze(0),
            value.transpose(0, 1).unsqueeze(0),
            packed_score,
            scale=scale,
            enable_gqa=enable_gqa,
            return_lse=wants_lse,
            mask_mod=packed_mask,
            dropout_p=dropout_p,
        )
    except Exception as error:  # flex_attention and its kernels check the rest of the arguments.
        rename(error, "varlen_attn")
        raise
    if not wants_lse:
        return results.squeeze(0).transpose(0, 1)
    return results[0].squeeze(0).transpose(0, 1), results[1].squeeze(0)


def _check_tensors(*tensors: Tensor) -> None:
    names = "query", "key", "value"
    require_tensors("varlen_attn", names, *tensors)
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.dim() != 3:
            raise ValueError(
                f"varlen_attn: {name} must be [tokens, heads, dimension], "
                f"got shape {tuple(tensor.shape)}"
            )


def _check_options(return_aux: Any, window_size: Any, score_mod: Any, mask_mod: Any) -> None:
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise TypeError(f"varlen_attn: return_aux must be an AuxRequest, got {return_aux!r}")
    if getattr(return_aux, "max_scores", False):
        raise ValueError("varlen_attn: return_aux may ask only for the LSE, got max_scores=True")
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(isinstance(side, _INTS) and side >= -1 for side in window_size):
        raise ValueError(
            f"varlen_attn: window_size must be two ints of at least -1, got {window_size!r}"
        )
    require_mods("varlen_attn", score_mod, mask_mod)


def _pack(query: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor, seqused_k: Tensor | None) -> _Packing:
    query_starts = key_starts = _as_int32("cu_seq_q", cu_seq_q, query)
    count = query_starts.size(0) - 1
    if count < 0:
        raise ValueError("varlen_attn: cu_seq_q must start with a 0, got an empty tensor")
    if cu_seq_k is not cu_seq_q:
        key_starts = _as_int32("cu_seq_k", cu_seq_k, query, count + 1)
    lengths = None if seqused_k is None else _as_int32("seqused_k", seqused_k, query, count)
    tokens = torch.arange(query.size(0), dtype=torch.int32, device=query.device)
    sequences = torch.bucketize(tokens, query_starts[1:], out_int32=True, right=True)
    return _Packing(sequences, query_starts, key_starts, lengths if count > 0 else None)


def _as_int32(name: str, tensor: Tensor, query: Tensor, size: int | None = None) -> Tensor:
    """The compiler can rearrange sums of int32 values, which it knows not to overflow."""
    require_tensor("varlen_attn", name, tensor)
    if tensor.dtype not in _INDEX_DTYPES:
        raise wrong_dtype("varlen_attn", name, tensor.dtype, _INDEX_DTYPES)
    if tensor.dim() != 1 or (size is not None and tensor.size(0) != size):
        wanted = "sequences + 1" if size is None else size
        raise ValueError(
            f"varlen_attn: {name} must have shape [{wanted}], got {list(tensor.shape)}"
        )
    if tensor.device != query.device:
        raise on_another_device("varlen_attn", name, tensor, query.device)
    return tensor.int().contiguous()
