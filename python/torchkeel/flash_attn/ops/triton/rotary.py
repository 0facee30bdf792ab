"""The rotation beneath `layers.rotary`, for programs with an autograd function of their own."""

from torch import Tensor

from torchkeel.flash_attn._rotation import rotate_in_place, rotated, rotation_by

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Like `layers.rotary.apply_rotary_emb`. With `conjugate` it rotates the other way."""
    tables = cos, sin, seqlen_offsets, cu_seqlens
    rotation = rotation_by("apply_rotary", *tables, interleaved, conjugate=conjugate)
    return rotate_in_place(x, rotation) if inplace else rotated(x, rotation)
