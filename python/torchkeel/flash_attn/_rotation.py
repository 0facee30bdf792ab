"""The operator that rotates queries and keys, with its gradient and its form in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchkeel import _native
from torchkeel._arguments import checked_size, require_tensor
from torchkeel._library import define, needs_dispatch, needs_grad, require_one_device
from torchkeel.attention._autograd import saveable

_ROTATE_INTO = _native.kernel("_rotate_into")
_TENSORS = 4  # The first fields of `Rotation`.


class Rotation(NamedTuple):
    """The operator's arguments after `x`, as include/keel/rotary.h describes them."""

    cos: Tensor
    sin: Tensor
    offsets: Tensor | None
    cu_seqlens: Tensor | None
    offset: int
    turned_heads: int | None
    interleaved: bool
    advances: bool
    conjugate: bool


def rotation_by(
    op: str,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    *,
    advances: bool = True,
    conjugate: bool = False,
) -> Rotation:
    """Checks what C++ cannot see."""
    require_tensor(op, "cos", cos)
    require_tensor(op, "sin", sin)
    if cu_seqlens is not None:
        require_tensor(op, "cu_seqlens", cu_seqlens)
    if needs_grad(cos, sin):
        raise NotImplementedError(
            f"{op}: cos and sin get no gradient, but one requires grad. Detach it, or use "
            "apply_rotary_emb_torch"
        )
    flags = None, bool(interleaved), advances, bool(conjugate)
    if isinstance(offsets, Tensor):
        return Rotation(cos, sin, offsets, cu_seqlens, 0, *flags)
    return Rotation(cos, sin, None, cu_seqlens, checked_size(op, "seqlen_offsets", offsets), *flags)


def rotated(x: Tensor, rotation: Rotation) -> Tensor:
    require_tensor("apply_rotary", "x", x)
    result: Tensor = (_run if _is_plain(x, rotation) else _operator)(x, *rotation)
    return result


def rotate_in_place(x: Tensor, rotation: Rotation) -> Tensor:
    """Returns the tensor that has the rotation's gradient."""
    require_tensor("apply_rotary", "x", x)
    if not _is_plain(x, rotation):
        return stored(x, rotated(x, rotation))
    _native.call(_ROTATE_INTO, x, x, *rotation)
    increment_version(x)
    return x


def stored(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` over `x`, even where autograd forbids that, since flash-attn does."""
    if not needs_grad(x):
        return x.copy_(result)
    if x.is_leaf:
        with torch.no_grad():
            x.copy_(result)
        return result
    if torch.compiler.is_compiling():
        return x.copy_(result)
    try:
        return x.copy_(result)
    except RuntimeError:  # It is a view of a leaf, or a result of `unbind` or `split`.
        x.data.copy_(result.detach())
        return result


def _is_plain(x: Tensor, rotation: Rotation) -> bool:
    return not needs_dispatch("apply_rotary", x, *rotation[:_TENSORS]) and not needs_grad(x)


def _allocate(x: Tensor, *rotation: Any) -> Tensor:
    require_one_device("apply_rotary", x, *rotation[:_TENSORS])
    return x.new_empty(x.shape)


def _run(x: Tensor, *rotation: Any) -> Tensor:
    output = torch.empty_like(x, memory_format=torch.contiguous_format)
    _native.call(_ROTATE_INTO, output, x, *rotation)
    return output


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*map(saveable, inputs[1 : 1 + _TENSORS]))
    ctx.settings = inputs[1 + _TENSORS :]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rotation = Rotation(*ctx.saved_tensors, *ctx.settings)
    backwards = rotation._replace(conjugate=not rotation.conjugate)
    return rotated(gradient, backwards), *[None] * len(rotation)


_operator = define(
    "rotate",
    "(Tensor x, Tensor cos, Tensor sin, Tensor? offsets, Tensor? cu_seqlens, SymInt offset, "
    "SymInt? turned_heads, bool interleaved, bool advances, bool conjugate) -> Tensor",
    _allocate,
    _run,
    torch.Tag.flexible_layout,
)
torch.library.register_autograd(_operator, _differentiate, setup_context=_save)
