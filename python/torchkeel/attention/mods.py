"""Ready-made masks and score modifications.

Each is plain torch code, so it also runs in torch's FlexAttention. Each is written in terms of
values of one axis (the query, the key or their distance), which the compiler bounds and tabulates.
"""

from __future__ import annotations

import math
import numbers
from functools import partial

import torch
from torch import Tensor

from torchkeel._arguments import (
    LARGEST_INT,
    checked_pair,
    checked_size,
    positive_size,
    require_rank,
    require_tensor,
)

from . import _formulas
from ._bounds import within_bounds
from ._checks import require_callable
from ._sinks import with_sinks
from ._tracer import MaskMod, ScoreMod, register_constant_module, register_wrapper

__all__ = [
    "Mask",
    "alibi",
    "apply_sinks",
    "bucketed_bias",
    "causal",
    "chain",
    "document_ids",
    "documents",
    "key_padding",
    "neighbourhood",
    "packed_documents",
    "prefix_lm",
    "relative_bias",
    "shift_mask",
    "shift_score",
    "sinks",
    "sliding_window",
    "soft_cap",
]


class Mask:
    """A `mask_mod` that combines with others, and with plain functions, by `&`, `|` and `~`."""

    def __init__(self, function: MaskMod) -> None:
        require_callable("Mask", function)
        self.function = function

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return self.function(b, h, q, k)

    def __and__(self, other: MaskMod) -> Mask:
        require_callable("Mask", other)
        return Mask(partial(_formulas.both, self.function, _function_of(other)))

    def __or__(self, other: MaskMod) -> Mask:
        require_callable("Mask", other)
        return Mask(partial(_formulas.either, self.function, _function_of(other)))

    def __invert__(self) -> Mask:
        return Mask(partial(_formulas.inverse, self.function))

    __rand__ = __and__
    __ror__ = __or__


def _function_of(mask_mod: MaskMod) -> MaskMod:
    return mask_mod.function if type(mask_mod) is Mask else mask_mod


register_wrapper(Mask)
register_constant_module(_formulas.__name__)


def causal() -> Mask:
    """Each query sees its own position and those before it."""
    return Mask(_formulas.causal)


def sliding_window(size: int, *, causal: bool = True) -> Mask:
    """The `size` keys that end at the query. If not `causal`, also the `size - 1` after it."""
    size = positive_size("sliding_window", "size", size)
    return Mask(partial(_formulas.causal_window if causal else _formulas.two_sided_window, size))


def sinks(count: int) -> Mask:
    """The first `count` keys, causally. StreamingLLM is `sliding_window(size) | sinks(count)`."""
    return Mask(partial(_formulas.sinks, checked_size("sinks", "count", count)))


def prefix_lm(length: int | Tensor) -> Mask:
    """Causal, but every query sees the first `length` keys: an int, or one for each sequence."""
    return Mask(partial(_formulas.prefix_lm, _per_sequence("prefix_lm", "length", length)))


def key_padding(is_token: Tensor) -> Mask:
    """The keys at which `is_token`, a bool tensor of `[keys]` or `[batch, keys]`, is true."""
    _check_tensor("key_padding", "is_token", is_token, (1, 2))
    if is_token.dtype != torch.bool:
        raise TypeError(f"key_padding: is_token must hold bools, got {is_token.dtype}")
    return Mask(partial(_formulas.key_padding, is_token))


def documents(ids: Tensor, key_ids: Tensor | None = None) -> Mask:
    """Pairs with equal ids, which are `[length]` or `[batch, length]`. Keys may have their own."""
    of_keys = ids if key_ids is None else key_ids
    _check_tensor("documents", "ids", ids, (1, 2), integer=True)
    _check_tensor("documents", "key_ids", of_keys, (1, 2), integer=True)
    return Mask(partial(_formulas.documents, ids, of_keys))


def document_ids(offsets: Tensor, length: int) -> Tensor:
    """The int32 id of each of `length` tokens, where document `i` starts at `offsets[..., i]`.

    Tokens before the first offset form one more document, with the id -1, and so do those past the
    last. The offsets must not decrease. It does not wait for a GPU, where a later call raises that.
    """
    _check_tensor("document_ids", "offsets", offsets, (1, 2), integer=True)
    if offsets.size(-1) == 0:
        raise ValueError("document_ids: offsets must start with 0, got an empty tensor")
    steps = within_bounds("document length", offsets.long().diff(), 0, LARGEST_INT)
    offsets = torch.cat([offsets[..., :1], steps], -1).cumsum(-1)
    tokens = torch.arange(checked_size("document_ids", "length", length), device=offsets.device)
    tokens = tokens.expand(*offsets.shape[:-1], -1).contiguous()
    return torch.searchsorted(offsets, tokens, right=True, out_int32=True) - 1


def packed_documents(offsets: Tensor, length: int, within: MaskMod | None = None) -> Mask:
    """The documents of `document_ids`. `within` sees positions counted from a document's start."""
    ids = document_ids(offsets, length)
    if within is None:
        return documents(ids)
    require_callable("packed_documents", within)
    starts = torch.nn.functional.pad(offsets, (1, 0)).gather(-1, ids.long() + 1)
    positions = (torch.arange(length, device=ids.device) - starts).int()
    return documents(ids) & partial(_formulas.at_positions, within, positions)


def neighbourhood(shape: tuple[int, int], window: tuple[int, int], *, inward: bool = True) -> Mask:
    """A `window` of (rows, columns) around each pixel of an image of `shape`, in row-major order.

    At a border the window moves `inward` and keeps its size, as in NATTEN, or else is cut off.
    """
    height, width = checked_pair("neighbourhood", "shape", shape, positive=True)
    rows, columns = checked_pair("neighbourhood", "window", window, positive=True)
    if inward and (rows > height or columns > width):
        raise ValueError(f"neighbourhood: window must fit in the shape {shape}, got {window}")
    return Mask(partial(_formulas.neighbourhood, [height, width], [rows, columns], inward))


def shift_mask(mask_mod: MaskMod, offset: int | Tensor) -> Mask:
    """For queries that start at position `offset`: an int, or one for each sequence."""
    require_callable("shift_mask", mask_mod)
    offset = _per_sequence("shift_mask", "offset", offset)
    return Mask(partial(_formulas.shifted_mask, mask_mod, offset))


def shift_score(score_mod: ScoreMod, offset: int | Tensor) -> ScoreMod:
    """Like `shift_mask`, for a score modification."""
    _require_score_mods("shift_score", score_mod)
    offset = _per_sequence("shift_score", "offset", offset)
    return partial(_formulas.shifted_score, score_mod, offset)


def chain(*score_mods: ScoreMod) -> ScoreMod:
    """Applies `score_mods` from first to last."""
    _require_score_mods("chain", *score_mods)
    return partial(_formulas.chain, score_mods)


def alibi(heads: int | Tensor) -> ScoreMod:
    """Subtracts `slope * abs(q - k)`. Give the slopes, or the number of heads for the paper's."""
    if isinstance(heads, Tensor):
        _check_tensor("alibi", "the slopes", heads, (1,))
        return partial(_formulas.alibi, heads)
    count = int(positive_size("alibi", "heads", heads))
    regular = 1 << (count.bit_length() - 1)
    return partial(_formulas.for_heads, count, partial(_formulas.geometric_alibi, regular))


def soft_cap(cap: float) -> ScoreMod:
    """`cap * tanh(score / cap)`."""
    if not isinstance(cap, (int, float, numbers.Real)):
        raise TypeError(f"soft_cap: cap must be a number, got {type(cap).__name__}")
    if not 0 < cap < math.inf:
        raise ValueError(f"soft_cap: cap must be positive and finite, got {cap}")
    return partial(_formulas.soft_cap, cap)


def relative_bias(table: Tensor) -> ScoreMod:
    """Adds `table[h, k - q + reach]`, of `[heads, 2 * reach + 1]` or one row for all heads.

    Keys that lie further away share the entries at the ends.
    """
    _check_tensor("relative_bias", "table", table, (1, 2))
    if table.size(-1) % 2 == 0:
        shape = tuple(table.shape)
        raise ValueError(f"relative_bias: table must have an odd last size, got shape {shape}")
    return partial(_formulas.relative_bias, table)


def bucketed_bias(table: Tensor, max_distance: int = 128, *, causal: bool = False) -> ScoreMod:
    """T5's relative bias. `table` is `[buckets, heads]`, like the weight of its embedding."""
    _check_tensor("bucketed_bias", "table", table, (2,))
    per_side = table.size(0) if causal else table.size(0) // 2
    exact = per_side // 2
    if not 0 < exact < positive_size("bucketed_bias", "max_distance", max_distance):
        raise ValueError(
            "bucketed_bias: table must have from 2 to 2 * max_distance - 1 buckets for each "
            f"direction, got {per_side} and max_distance={max_distance}"
        )
    ahead = torch.arange(-max_distance, max_distance + 1, device=table.device)
    distance = (-ahead).clamp(min=0) if causal else ahead.abs()
    growth = torch.log(distance.clamp(min=exact).float() / exact) / math.log(max_distance / exact)
    far = (exact + (growth * (per_side - exact)).long()).clamp(max=per_side - 1)
    buckets = torch.where(distance < exact, distance, far)
    buckets = (buckets if causal else buckets + per_side * (ahead > 0)).int()
    return partial(_formulas.bucketed_bias, table, buckets)


def apply_sinks(output: Tensor, lse: Tensor, logits: Tensor) -> Tensor:
    """Attention's `output` had each head one more key, with the score `logits[h]` and no value."""
    _check_tensor("apply_sinks", "output", output, (4,))
    _check_tensor("apply_sinks", "lse", lse, (3,))
    _check_tensor("apply_sinks", "logits", logits, (1,))
    if lse.shape != output.shape[:3] or logits.size(0) != output.size(1):
        raise ValueError(
            f"apply_sinks: lse and logits must have shapes {tuple(output.shape[:3])} and "
            f"({output.size(1)},), got {tuple(lse.shape)} and {tuple(logits.shape)}"
        )
    return with_sinks(output, lse, logits)[0]


def _per_sequence(operator: str, name: str, value: int | Tensor) -> int | Tensor:
    if not isinstance(value, Tensor):
        return checked_size(operator, name, value)
    _check_tensor(operator, name, value, (0, 1), integer=True)
    return value


def _check_tensor(
    operator: str, name: str, tensor: Tensor, ranks: tuple[int, ...], *, integer: bool = False
) -> None:
    require_tensor(operator, name, tensor)
    require_rank(operator, name, tensor, ranks)
    if integer and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise TypeError(f"{operator}: {name} must hold integers, got {tensor.dtype}")


def _require_score_mods(operator: str, *score_mods: object) -> None:
    for score_mod in score_mods:
        if isinstance(score_mod, Mask) or not callable(score_mod):
            got = type(score_mod).__name__
            raise TypeError(f"{operator}: a score modification must be a function, got {got}")
