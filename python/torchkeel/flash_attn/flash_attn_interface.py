"""flash-attn 2's attention functions."""

from typing import Any

import torch
from torch import Tensor

from . import _cache, _dense, _packed
from ._checks import DENSE, PACKED, unpacked
from ._options import Options

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False  # flash-attn's test suite imports this, and `_get_block_size_n`.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """Attention within each sequence of a batch.

    When there are more or fewer keys than queries, `causal`, `window_size` and `alibi_slopes` align
    the last query with the last key. A query that sees no key has a zero output and an LSE of -inf.

    Args:
        q: `[batch, queries, heads, head_dim]`.
        k: `[batch, keys, key_heads, head_dim]`. `heads` is a multiple of `key_heads`.
        v: Like `k`, with a last dimension of its own.
        dropout_p: The probability of zeroing each weight. Pass 0 for evaluation.
        softmax_scale: Defaults to `head_dim ** -0.5`.
        causal: Hides from each query the keys after its own.
        window_size: How many keys a query sees before and after its own, or -1 for all.
        softcap: If positive, each score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. A score loses its slope times the distance.
        deterministic: Gives the gradients the same bits on every run, which is slower.
        return_attn_probs: Returns `(output, lse, probabilities)`. The last is empty without
            dropout. With dropout it is `[batch, heads, queries, keys]`: each row's weights as
            shares of its greatest, negative where they were dropped. That is slow, and for tests.
        **keywords: Every function here also takes these:

            - `sinks`, also called `s_aux` or `learnable_sink`: `[heads]`, the score of one more
              key that has no value.
            - `score_mod` and `mask_mod`, as in `flex_attention`. They follow the other options.
            - `attention_chunk`: a query sees only the keys in its own run of so many positions.
            - `qv`: `[batch, queries, heads, value_dim]`. Scores are `q @ k.mT + qv @ v.mT`.
            - `q_descale`, `k_descale` and `v_descale`: float32 `[batch, key_heads]`, by which
              float8 operands are multiplied. Only the packed and the cached calls take float8.
              With keys and values of another dtype they have no effect.
            - `out`: a tensor to copy the output into.
            - `return_softmax_lse`: returns `(output, lse)`.
            - `num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and `fa_version`, which
              tune other libraries' kernels and have no effect.

    Returns:
        The output, `[batch, queries, heads, value_dim]`. The LSE, if asked for, is float32
        `[batch, heads, queries]`.
    """
    options = Options(
        "flash_attn_func",
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
        keywords,
    )
    return _dense.attend(options, q, k, v)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`flash_attn_func` on `qkv`, which is `[batch, seqlen, 3, heads, head_dim]`."""
    op = "flash_attn_qkvpacked_func"
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    options = Options(op, dropout_p, *scores, deterministic, return_attn_probs, keywords)
    return _dense.attend(options, *unpacked(op, "qkv", qkv, DENSE, 3))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`flash_attn_func` on `q` and on `kv`, which is `[batch, keys, 2, key_heads, head_dim]`."""
    op = "flash_attn_kvpacked_func"
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    options = Options(op, dropout_p, *scores, deterministic, return_attn_probs, keywords)
    return _dense.attend(options, q, *unpacked(op, "kv", kv, DENSE, 2))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """`flash_attn_func` within each of the sequences that are packed along the first dimension.

    Args:
        q: `[queries, heads, head_dim]`, as is the output. The LSE is `[heads, queries]`.
        k: `[keys, key_heads, head_dim]`, or with a block table
            `[pages, page_size, key_heads, head_dim]`, with any page size.
        v: Like `k`, with a last dimension of its own.
        cu_seqlens_q: `[sequences + 1]`: 0, and then the end of each sequence's queries.
        cu_seqlens_k: The same for the keys. It may be None with `block_table` and `seqused_k`.
        max_seqlen_q: It only sizes the probabilities of `return_attn_probs`.
        max_seqlen_k: Likewise.
        block_table: `[sequences, pages of a sequence]`. There are then no gradients.
        seqused_q: `[sequences]`: how many of each sequence's queries count. The rest get zeros.
        seqused_k: `[sequences]`: how many of each sequence's keys count.
        page_table: FlashAttention-3's name for `block_table`.
        s_aux: The sinks. Libraries look for this name in the signature.
    """
    op = "flash_attn_varlen_func"
    if s_aux is not None:
        keywords["s_aux"] = s_aux
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    options = Options(op, dropout_p, *scores, deterministic, return_attn_probs, keywords)
    table = _either_table(op, block_table, page_table)
    sequences = _packed.Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, table)
    return _packed.attend(options, q, k, v, sequences, (max_seqlen_q, max_seqlen_k))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`flash_attn_varlen_func` on `qkv`, which is `[tokens, 3, heads, head_dim]`."""
    op = "flash_attn_varlen_qkvpacked_func"
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    options = Options(op, dropout_p, *scores, deterministic, return_attn_probs, keywords)
    q, k, v = unpacked(op, "qkv", qkv, PACKED, 3)
    sequences = _packed.Sequences(cu_seqlens, cu_seqlens)
    return _packed.attend(options, q, k, v, sequences, (max_seqlen, max_seqlen))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`flash_attn_varlen_func` on `q` and on `kv`, which is `[keys, 2, key_heads, head_dim]`."""
    op = "flash_attn_varlen_kvpacked_func"
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    options = Options(op, dropout_p, *scores, deterministic, return_attn_probs, keywords)
    k, v = unpacked(op, "kv", kv, PACKED, 2)
    sequences = _packed.Sequences(cu_seqlens_q, cu_seqlens_k)
    return _packed.attend(options, q, k, v, sequences, (max_seqlen_q, max_seqlen_k))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Appends new keys and values to a cache, and attends to all that it then holds.

    The other arguments are those of `flash_attn_func`. There are no gradients. `score_mod` and
    `mask_mod` see a query's position in the cache, as they do in `decode`.

    Args:
        q: `[batch, queries, heads, head_dim]`.
        k_cache: `[rows, capacity, key_heads, head_dim]`, or with a block table
            `[pages, page_size, key_heads, head_dim]`, with any page size.
        v_cache: Like `k_cache`, with a last dimension of its own.
        k: `[batch, new tokens, key_heads, head_dim]`, to be written after each sequence's last key.
        v: The values that go with `k`.
        rotary_cos: `[positions, rotary_dim / 2]`. It rotates `k` and `q` from each sequence's
            length on. Without `causal` or a window, every query is at the first of those positions.
        rotary_sin: Like `rotary_cos`.
        cache_seqlens: Each sequence's length before the call, or one int for all. The call does
            not advance it. It defaults to the whole cache.
        cache_batch_idx: `[batch]`: each sequence's row of the cache.
        cache_leftpad: `[batch]`: where each sequence starts in its row. The lengths include that.
        block_table: `[batch, pages of a sequence]`.
        rotary_interleaved: Whether a feature is paired with its neighbour, or with the other half.
        num_splits: How many parts of each sequence run side by side. Zero chooses.
        return_softmax_lse: Returns `(output, lse)`.
        page_table: FlashAttention-3's name for `block_table`.
        cu_seqlens_q: With it `q` is packed, as in `flash_attn_varlen_func`, and so are the results.
        cu_seqlens_k_new: With it `k` and `v` are packed.
        max_seqlen_q: Not needed.
        rotary_seqlens: `[batch]`: the positions to rotate from, in place of the lengths.
        s_aux: The sinks. Libraries look for this name in the signature.
    """
    op = "flash_attn_with_kvcache"
    if return_softmax_lse:
        keywords["return_softmax_lse"] = True
    if s_aux is not None:
        keywords["s_aux"] = s_aux
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    options = Options(op, 0.0, *scores, False, False, keywords)
    table = _either_table(op, block_table, page_table)
    cache = _cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, table)
    new = _cache.NewTokens(k, v, cu_seqlens_k_new)
    rotary = _cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    return _cache.attend(options, q, cu_seqlens_q, cache, new, rotary, num_splits)


def _either_table(op: str, block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError(f"{op}: pass block_table or page_table, got both")
    return page_table if block_table is None else block_table


def _get_block_size_n(
    device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool
) -> int:
    """How many keys share a scale in the probabilities of `return_attn_probs`: a whole row."""
    return 2**31 - 1
