"""Rotary position embedding: each token's rows of the tables, and the rotation by them."""

import math

import torch
from torch import Tensor

from torchkeel._arguments import checked_size, require_tensor
from torchkeel._library import needs_grad
from torchkeel.attention._checks import on_another_device

from ._checks import DENSE, PACKED, require_indices, sequence_count, wrong_layout

Angles = tuple[Tensor, Tensor]  # Cosines and sines, [..., tokens, rotary_dim / 2].


def apply_tables(
    op: str,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    inplace: bool,
    conjugate: bool = False,
) -> Tensor:
    require_tensor(op, "x", x)
    layout = DENSE if cu_seqlens is None else PACKED
    if x.dim() != len(layout):
        raise wrong_layout(op, "x", x, layout)
    cos, sin = angles_of(op, x, cos, sin, offsets, cu_seqlens)
    angles = cos, -sin if conjugate else sin
    if not inplace:
        return rotated(x, angles, interleaved)
    return stored(x, rotated(spared(x, *angles), angles, interleaved))


def angles_of(
    op: str,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    advances: bool = True,
) -> Angles:
    """For the tokens of `x`. Unless it `advances`, all of a sequence's are at its offset."""
    _require_tables(op, x, cos, sin)
    device = x.device
    batch = (
        x.size(0) if cu_seqlens is None else sequence_count(op, "cu_seqlens", cu_seqlens, device)
    )
    if isinstance(offsets, Tensor):
        require_indices(op, "seqlen_offsets", offsets, device, batch)
    else:
        offsets = checked_size(op, "seqlen_offsets", offsets)
    if cu_seqlens is not None:
        return _packed_angles(op, cos, sin, x.size(0), offsets, cu_seqlens, advances)

    tokens = x.size(1) if advances else 1
    if isinstance(offsets, Tensor):
        first = offsets.unsqueeze(1)
        return _rows(op, cos, sin, first + torch.arange(tokens, device=device))
    if offsets + tokens > cos.size(0):
        raise _outside_tables(op, cos, offsets + tokens - 1)
    return cos[offsets : offsets + tokens], sin[offsets : offsets + tokens]


def rotated(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """Turns the first features of `[..., tokens, heads, head_dim]` in pairs, and rounds once."""
    half = angles[0].size(-1)
    precision = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.unsqueeze(-2).to(precision) for table in angles)
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    first, second = torch.unflatten(x[..., : 2 * half].to(precision), -1, pairs).unbind(axis)
    turned = (first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)
    result = torch.stack(turned, axis).flatten(-2).to(x.dtype)
    return result if 2 * half == x.size(-1) else torch.cat([result, x[..., 2 * half :]], -1)


def spared(x: Tensor, *tables: Tensor) -> Tensor:
    """What to rotate if `x` will be overwritten: the gradient of a table needs its old values."""
    return x.clone() if needs_grad(*tables) else x


def stored(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` over `x`, and returns the tensor that has the result's gradient."""
    if torch.compiler.is_compiling() or not needs_grad(x) or _autograd_allows_writing(x):
        return x.copy_(result)
    x.data.copy_(result.detach())  # flash-attn writes to these too.
    return result


def _autograd_allows_writing(x: Tensor) -> bool:
    """It does not for a leaf, a view of one, or a result of `unbind`, `split` or the like."""
    if x._base is None:
        return not x.is_leaf
    autograd = torch._C._autograd
    is_plain_view = autograd._get_creation_meta(x) == autograd.CreationMeta.DEFAULT
    return bool(is_plain_view) and not x._base.is_leaf


def _packed_angles(
    op: str,
    cos: Tensor,
    sin: Tensor,
    tokens: int,
    offsets: int | Tensor,
    cu_seqlens: Tensor,
    advances: bool,
) -> Angles:
    """The rows after the last sequence are not turned."""
    rows = torch.arange(tokens, device=cos.device)
    sequences = torch.searchsorted(cu_seqlens[1:].contiguous(), rows, right=True)
    positions = rows - cu_seqlens[sequences] if advances else torch.zeros_like(rows)
    if isinstance(offsets, Tensor):
        offsets = torch.nn.functional.pad(offsets, (0, 1))[sequences]
    is_padding = sequences == cu_seqlens.size(0) - 1
    cos, sin = _rows(op, cos, sin, (positions + offsets).masked_fill(is_padding, 0))
    return cos.masked_fill(is_padding[:, None], 1), sin.masked_fill(is_padding[:, None], 0)


def _rows(op: str, cos: Tensor, sin: Tensor, positions: Tensor) -> Angles:
    """A position outside the tables raises where that needs no waiting, and else gives NaN."""
    inside = positions.clamp(0, cos.size(0) - 1)
    is_outside = inside != positions
    can_look = type(positions) is Tensor and positions.is_cpu and not torch.compiler.is_compiling()
    if can_look and is_outside.any():
        raise _outside_tables(op, cos, int(positions[is_outside][0]))
    return cos[inside].masked_fill(is_outside.unsqueeze(-1), math.nan), sin[inside]


def _require_tables(op: str, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    for name, table in ("cos", cos), ("sin", sin):
        require_tensor(op, name, table)
        if table.dim() != 2 or table.size(0) == 0:
            raise wrong_layout(op, name, table, ("positions", "rotary_dim / 2"))
        if table.device != x.device:
            raise on_another_device(op, name, table, x.device)
    if sin.shape != cos.shape:
        raise wrong_layout(op, "sin", sin, tuple(cos.shape))
    if 2 * cos.size(1) > x.size(-1):
        raise ValueError(
            f"{op}: the rotary dimension must be at most the head dimension, {x.size(-1)}, "
            f"got {2 * cos.size(1)}"
        )
    if not x.is_floating_point():
        raise TypeError(f"{op}: the tensor to rotate must hold floats, got {x.dtype}")


def _outside_tables(op: str, cos: Tensor, position: int) -> ValueError:
    return ValueError(
        f"{op}: a position must be within the {cos.size(0)} rows of cos and sin, got {position}"
    )
