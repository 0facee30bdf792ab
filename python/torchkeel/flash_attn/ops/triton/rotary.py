"""The rotation beneath `layers.rotary`, for programs with an autograd function of their own."""

from torch import Tensor

from torchkeel.flash_attn._rotation import apply_tables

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
    return apply_tables(
        "apply_rotary", x, cos, sin, seqlen_offsets, cu_seqlens, interleaved, inplace, conjugate
    )
