"""FlashAttention-3's functions, whose arguments come in another order. They run on any device.

`install` makes this module `flash_attn_interface`. The arguments mean what they do in
`torchkeel.flash_attn`, but `return_attn_probs` returns `(output, lse)`.
"""

from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import require_tensors

from . import flash_attn_interface as _version_2
from ._checks import split_heads, wrong_layout

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """Attention within each sequence of a batch of `[batch, seqlen, heads, head_dim]`."""
    _add(keywords, qv, q_descale, k_descale, v_descale, attention_chunk, return_attn_probs)
    scores = softmax_scale, causal, window_size, softcap
    return _version_2.flash_attn_func(
        q, k, v, 0.0, *scores, deterministic=deterministic, **keywords
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """`flash_attn_func` on `[batch, seqlen, 3, heads, head_dim]`.

    With `num_heads_q`, `qkv` may be `[batch, seqlen, num_heads_q + 2 * key_heads, head_dim]`.
    """
    q, k, v = split_heads("flash_attn_qkvpacked_func", qkv, num_heads_q)
    _add(keywords, None, q_descale, k_descale, v_descale, attention_chunk, return_attn_probs)
    scores = softmax_scale, causal, window_size, softcap
    return _version_2.flash_attn_func(
        q, k, v, 0.0, *scores, deterministic=deterministic, **keywords
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Attention within each of the sequences that are packed along the first dimension."""
    _add(keywords, qv, q_descale, k_descale, v_descale, attention_chunk, return_attn_probs)
    keywords.update(seqused_q=seqused_q, seqused_k=seqused_k, s_aux=s_aux)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap
    return _version_2.flash_attn_varlen_func(
        q, k, v, *lengths, 0.0, *scores, deterministic=deterministic, **keywords
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Appends new keys and values to a cache, and attends to all that it then holds."""
    _add(keywords, qv, q_descale, k_descale, v_descale, attention_chunk, return_softmax_lse)
    return _version_2.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin),
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
        **keywords,
    )


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges the results of attention over parts of the keys.

    Args:
        out_partial: `[parts, batch, queries, heads, value_dim]`.
        lse_partial: `[parts, batch, queries, heads]`. A part with an LSE of -inf is left out.
        out: A tensor to copy the output into.
        out_dtype: The output's dtype. It defaults to that of `out_partial`.

    Returns:
        The output and the LSE, without the first dimension.
    """
    op = "flash_attn_combine"
    require_tensors(op, ("out_partial", "lse_partial"), out_partial, lse_partial)
    if lse_partial.shape != out_partial.shape[:-1]:
        raise wrong_layout(op, "lse_partial", lse_partial, tuple(out_partial.shape[:-1]))
    if out is not None and out.shape != out_partial.shape[1:]:
        raise wrong_layout(op, "out", out, tuple(out_partial.shape[1:]))
    lse = lse_partial.logsumexp(0)
    weighted = out_partial * (lse_partial - lse).exp().unsqueeze(-1)
    output = weighted.masked_fill(lse_partial.isneginf().unsqueeze(-1), 0).sum(0)
    output = output.to(out_dtype or (out_partial if out is None else out).dtype)
    return output if out is None else out.copy_(output), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """An empty tensor to pass as `scheduler_metadata`. Each call here schedules its own work."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _add(
    keywords: dict[str, Any],
    qv: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    attention_chunk: int,
    wants_lse: bool,
) -> None:
    """Adds those of the arguments that flash-attn 2 lacks, unless they have their defaults."""
    if qv is not None:
        keywords["qv"] = qv
    if not (q_descale is None and k_descale is None and v_descale is None):
        keywords.update(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if attention_chunk:
        keywords["attention_chunk"] = attention_chunk
    if wants_lse:
        keywords["return_softmax_lse"] = True
