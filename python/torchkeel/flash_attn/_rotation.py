"""Rotary position embedding: each token's rows of the tables, and the rotation by them."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import checked_size, require_tensor
from torchkeel._library import needs_dispatch, needs_grad
from torchkeel.attention._autograd import saveable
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
    if needs_dispatch(None, x, *angles) or needs_grad(x, *angles):
        return stored(x, rotated(spared(x, *angles), angles, interleaved))
    return _rotate_into(x, x, angles, interleaved)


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
        return _rows(
            op, cos, sin, first if tokens == 1 else first + torch.arange(tokens, device=device)
        )
    if offsets + tokens > cos.size(0):
        raise _outside_tables(op, cos, offsets + tokens - 1)
    return cos[offsets : offsets + tokens], sin[offsets : offsets + tokens]


def rotated(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """Turns the first features of `[..., tokens, heads, head_dim]` in pairs, and rounds once."""
    if needs_dispatch(None, x, *angles) or needs_grad(*angles):
        return rotated_by_formula(x, angles, interleaved)
    if needs_grad(x):
        result: Tensor = _Rotation.apply(x, *angles, interleaved)
        return result
    return _rotate_into(_with_unturned_features(x, angles), x, angles, interleaved)


def rotated_by_formula(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """For a compiler to fuse, or for autograd to differentiate by the angles."""
    cos, sin = _for_each_head(angles, x)
    first, second = _pairs(x.to(cos.dtype), cos.size(-1), interleaved)
    turned = (first * cos).addcmul(second, sin, value=-1), (first * sin).addcmul(second, cos)
    result = torch.stack(turned, -1 if interleaved else -2).flatten(-2).to(x.dtype)
    return torch.cat([result, x[..., result.size(-1) :]], -1)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(saveable(cos), saveable(sin))
        ctx.interleaved = interleaved
        return rotated(x, (cos, sin), interleaved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rotated(gradient, (cos, -sin), ctx.interleaved), None, None, None


def _rotate_into(out: Tensor, x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """It moves a third of the formula's bytes. `out` may be `x`."""
    cos, sin = _for_each_head(angles, x)
    first, second = _pairs(x, cos.size(-1), interleaved)
    new_first, new_second = _pairs(out, cos.size(-1), interleaved)
    along, across = first * cos, first * sin
    torch.addcmul(along, second, sin, value=-1, out=new_first)
    torch.addcmul(across, second, cos, out=new_second)
    return out


def _with_unturned_features(x: Tensor, angles: Angles) -> Tensor:
    result, turned = x.new_empty(x.shape), 2 * angles[0].size(-1)
    if turned < x.size(-1):
        result[..., turned:] = x[..., turned:]
    return result


def _for_each_head(angles: Angles, x: Tensor) -> Angles:
    precision = torch.promote_types(x.dtype, torch.float32)
    return angles[0].unsqueeze(-2).to(precision), angles[1].unsqueeze(-2).to(precision)


def _pairs(x: Tensor, count: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
    return x[..., :count], x[..., count : 2 * count]


def spared(x: Tensor, *tables: Tensor) -> Tensor:
    """What to rotate if `x` will be overwritten: the gradient of a table needs its old values."""
    return x.clone() if needs_grad(*tables) else x


def stored(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` over `x`, and returns the tensor that has the result's gradient."""
    if torch.compiler.is_compiling() or not needs_grad(x):
        return x.copy_(result)
    try:
        return x.copy_(result)
    except RuntimeError:
        # Autograd forbids it for a leaf, or a result of `unbind` or `split`. flash-attn does not.
        x.data.copy_(result.detach())
        return result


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
