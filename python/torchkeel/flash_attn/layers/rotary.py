"""Rotary position embeddings, as in `flash_attn.layers.rotary`."""

from typing import Any

import torch
from torch import Tensor

from torchkeel._library import needs_grad
from torchkeel.flash_attn._checks import DENSE, split_heads, unpacked
from torchkeel.flash_attn._rotation import Rotation, rotate_in_place, rotated, rotation_by, stored

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of features by a right angle: `(a, b)` becomes `(-b, a)`."""
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = torch.unflatten(x, -1, pairs).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates `x` in plain torch, by tables of `[seqlen, pairs]` or `[batch, seqlen, pairs]`."""
    cos, sin = (
        (table.repeat_interleave(2, -1) if interleaved else table.tile(2)).unsqueeze(-2)
        for table in (cos, sin)
    )
    turned, rest = x[..., : cos.size(-1)], x[..., cos.size(-1) :]
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first `rotary_dim` features of each head by the angles of its token's position.

    Args:
        x: `[batch, seqlen, heads, head_dim]`, or with `cu_seqlens` `[tokens, heads, head_dim]`.
        cos: `[positions, rotary_dim / 2]`. It gets no gradient. A position outside it is a
            `ValueError`.
        sin: Like `cos`.
        interleaved: Pairs each feature with its neighbour, as GPT-J does. Otherwise the first half
            is paired with the second, as in GPT-NeoX.
        inplace: Also writes the result over `x`.
        seqlen_offsets: The position of the first token: an int, or one for each sequence.
        cu_seqlens: `[sequences + 1]`: 0, and then the end of each packed sequence.
        max_seqlen: Not needed.
    """
    rotation = rotation_by("apply_rotary_emb", cos, sin, seqlen_offsets, cu_seqlens, interleaved)
    return rotate_in_place(x, rotation) if inplace else rotated(x, rotation)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and the keys in place. The keys may have tables of their own.

    `qkv` is `[batch, seqlen, 3, heads, head_dim]`, or with `num_heads_q` it is
    `[batch, seqlen, num_heads_q + 2 * key_heads, head_dim]`.
    """
    op = "apply_rotary_emb_qkv_"
    q, k, v = split_heads(op, qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    rotation = rotation_by(op, cos, sin, seqlen_offsets, None, interleaved)
    if cos_k is cos and sin_k is sin:
        return _rotate_first_heads(qkv, q.size(2) + k.size(2), rotation)
    of_keys = rotation_by(op, cos_k, sin_k, seqlen_offsets, None, interleaved)
    return stored(qkv, torch.cat([rotated(q, rotation), rotated(k, of_keys), v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of `[batch, seqlen, 2, heads, head_dim]` in place."""
    op = "apply_rotary_emb_kv_"
    k, _ = unpacked(op, "kv", kv, DENSE, 2)
    rotation = rotation_by(op, cos, sin, seqlen_offsets, None, interleaved)
    return _rotate_first_heads(kv, k.size(2), rotation)


def _rotate_first_heads(packed: Tensor, count: int, rotation: Rotation) -> Tensor:
    """Counts the heads of stacked tensors one after another."""
    heads = packed.flatten(2, -2)
    rotation = rotation._replace(turned_heads=count)
    if packed.is_contiguous() and not needs_grad(packed):  # Then `heads` is a view.
        rotate_in_place(heads, rotation)
        return packed
    return stored(packed, rotated(heads, rotation).view(packed.shape))


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys in place, by tables that it makes and keeps.

    Args:
        dim: How many features of each head to rotate.
        base: Pair `i` turns by `base ** (-2 * i / dim)` for each position.
        interleaved: As in `apply_rotary_emb`.
        scale_base: Turns on XPos (arXiv 2212.10554), which scales each pair by its position.
        device: Where to make the buffers.
        pos_idx_in_fp32: Must be true. The angles are always computed in float32.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            raise NotImplementedError("RotaryEmbedding: pos_idx_in_fp32 must be True, got False")
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("scale", scale, persistent=False)
        # Subclasses, such as ModernBERT's, use these names and those of the private methods.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the rotated `qkv`, or with `kv` takes `qkv` for the queries and returns both.

        If `seqlen_offset` is a tensor, `max_seqlen` says how many positions the tables must hold.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + max(qkv.size(1), 0 if kv is None else kv.size(1))
        if max_seqlen is None and self._cos_cached is None:
            raise ValueError("RotaryEmbedding: a tensor of offsets needs max_seqlen, got None")
        self._update_cos_sin_cache(max_seqlen or 1, qkv.device, qkv.dtype)
        for_queries = for_keys = self._cos_cached, self._sin_cached
        if self.scale is not None:
            for_keys = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_queries, *for_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, *for_queries, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *for_keys, self.interleaved, seqlen_offset),
        )

    def _even_shares(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._even_shares(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._even_shares(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        fits = kept is not None and kept.device == device and kept.dtype == dtype
        if fits and seqlen <= self._seq_len_cached:
            return
        self._seq_len_cached = seqlen = max(seqlen, self._seq_len_cached)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device).unsqueeze(1)
        # Casting the model to 16 bits has rounded the buffers too much for large positions.
        is_exact = self.inv_freq.dtype == torch.float32
        angles = positions * (
            self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        )
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is not None:
            decay = self._compute_scale(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
