"""SDPA's `attn_mask` as a modification, with the states of its blocks."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._arguments import require_tensor, wrong_dtype
from torchkeel._library import WIDE_FLOATS, needs_dispatch

from . import _formulas
from ._block_lists import FULL, block_count
from ._checks import on_another_device
from ._tracer import Mods, register_constant_module

OP = "scaled_dot_product_attention"

BLOCK = 128  # The queries and the keys of a block, as in the kernels' tiles.

_MASK_DTYPES = (torch.bool, *WIDE_FLOATS)
# With no more pairs than this in a head, finding the empty blocks takes longer than it can save.
_FEW_PAIRS = 256 * 256
_READ_INTO = _native.kernel("_read_dense_mask_into")
_PLAIN, _CAUSAL = Mods(), Mods(mask=_formulas.causal)

register_constant_module(__name__)


def mods_and_states(
    mask: Tensor | None, is_causal: bool, pairs: tuple[int, ...], query: Tensor
) -> tuple[Mods, Tensor | None]:
    """`pairs` is the shape of the scores."""
    if mask is None:
        return _CAUSAL if is_causal else _PLAIN, None
    queries, keys = pairs[-2:]
    if _is_causal_bias(mask):
        _check_causal_bias(mask, pairs, is_causal)
        return _causal_bias_mods(mask, keys - queries, query.device), None

    mask = _checked(mask, pairs, query.device)
    axes, states = _axes_of(mask), None
    # The kernels find the empty tiles of a mask by themselves if it varies along one side only.
    if axes.endswith("qk") and queries * keys > _FEW_PAIRS:
        states = _block_states(mask.detach() if mask.requires_grad else mask, axes)
    causal = _formulas.causal if is_causal else None
    if mask.dtype == torch.bool:
        return Mods(None, partial(_element, mask, axes), causal), states
    return Mods(partial(_biased, mask, axes), None, causal), states


def _checked(mask: Tensor, pairs: tuple[int, ...], device: torch.device) -> Tensor:
    """The mask with at most four dimensions."""
    require_tensor(OP, "attn_mask", mask)
    if mask.dtype not in _MASK_DTYPES:
        raise wrong_dtype(OP, "attn_mask", mask.dtype, _MASK_DTYPES)
    if mask.device != device:
        raise on_another_device(OP, "attn_mask", mask, device)
    if not _broadcasts(mask.shape, pairs):
        raise ValueError(
            f"{OP}: attn_mask must broadcast to {list(pairs)}, got shape {list(mask.shape)}"
        )
    if len(pairs) > 4 and mask.dim() > 3:
        batch, rest = pairs[:-3], mask.shape[-3:]
        mask = mask.expand(*batch, *rest).reshape(math.prod(batch), *rest)
    return mask


def _broadcasts(shape: torch.Size, pairs: tuple[int, ...]) -> bool:
    for size, wanted in zip(shape, pairs[-len(shape) :], strict=False):
        if size != 1 and size != wanted:
            return False
    return len(shape) <= len(pairs)


def _axes_of(mask: Tensor) -> str:
    """Which of the indices b, h, q and k each dimension takes, or 0 if it is broadcast.

    An expanded dimension counts as broadcast, unless each of its elements needs its own gradient.
    """
    axes, is_learned = "", mask.requires_grad
    for axis, size, stride in zip("bhqk"[4 - mask.ndim :], mask.shape, mask.stride(), strict=True):
        axes += axis if size != 1 and (is_learned or stride != 0) else "0"
    return axes


def _element(mask: Tensor, axes: str, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    indices: dict[str, Any] = {"b": b, "h": h, "q": q, "k": k, "0": 0}
    return mask[tuple([indices[axis] for axis in axes])]


def _biased(bias: Tensor, axes: str, score: Tensor, *pair: Tensor) -> Tensor:
    return score + _element(bias, axes, *pair)


def _block_states(mask: Tensor, axes: str) -> Tensor:
    """A float mask is part of the score modification, so none of its blocks is partial."""
    if axes != "bhqk":
        read = [slice(1 if axis == "0" else None) for axis in axes]
        mask = mask[(*[None] * (4 - mask.dim()), *read)]
    batch, heads, queries, keys = mask.shape
    rows, columns = block_count(queries, BLOCK), block_count(keys, BLOCK)
    if not needs_dispatch(None, mask) and not torch.compiler.is_compiling():
        states = mask.new_empty((batch, heads, rows, columns), dtype=torch.uint8)
        _native.call(_READ_INTO, mask, BLOCK, states)
        return states
    # The same from torch's operators, which a compiler can fuse but which are slow one by one.
    kept = mask if mask.dtype == torch.bool else mask != -math.inf
    kept = torch.nn.functional.pad(kept, (0, columns * BLOCK - keys, 0, rows * BLOCK - queries))
    blocks = kept.reshape(batch, heads, rows, BLOCK, columns, BLOCK)
    states = blocks.any(3).any(-1).to(torch.uint8)
    return states + blocks.all(3).all(-1) if mask.dtype == torch.bool else states * FULL


def _is_causal_bias(mask: Tensor) -> bool:
    """Does not import torch.nn.attention.bias, which imports Dynamo."""
    return type(mask) is not Tensor and hasattr(mask, "seq_len_kv")


def _check_causal_bias(bias: Any, pairs: tuple[int, ...], is_causal: bool) -> None:
    if is_causal:
        raise ValueError(f"{OP}: pass is_causal or a CausalBias, got both")
    if (bias.seq_len_q, bias.seq_len_kv) != pairs[-2:]:
        raise ValueError(
            f"{OP}: attn_mask must be made for {pairs[-2]} queries and {pairs[-1]} keys, "
            f"got {bias.seq_len_q} and {bias.seq_len_kv}"
        )


def _causal_bias_mods(bias: Any, surplus_keys: int, device: torch.device) -> Mods:
    if bias.variant.name == "UPPER_LEFT" or surplus_keys == 0:
        return _CAUSAL
    # In a tensor, so that one kernel serves every length.
    shift = torch.full((), surplus_keys, dtype=torch.int32, device=device)
    return Mods(mask=partial(_formulas.shifted_mask, _formulas.causal, shift))
