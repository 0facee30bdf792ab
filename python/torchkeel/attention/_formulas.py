"""The bodies of the masks and modifications in `mods`, which binds their first arguments.

Unlike a closure, a bound function can be pickled, and a deep copy of it reads the copied tensors.
Pickles refer to these by name.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._tracer import MaskMod, ScoreMod, inside

_INT32 = torch.iinfo(torch.int32)


def both(first: MaskMod, second: MaskMod, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return first(b, h, q, k) & second(b, h, q, k)


def either(first: MaskMod, second: MaskMod, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return first(b, h, q, k) | second(b, h, q, k)


def inverse(mask_mod: MaskMod, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return ~mask_mod(b, h, q, k)


def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return k <= q


def causal_window(size: int, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (k <= q) & (q - k < size)


def not_before(left: int, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q - k <= left


def not_after(right: int, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return k - q <= right


def window_mask(left: int, right: int) -> MaskMod | None:
    """For a `window_size` as flash-attn has it, where -1 means no limit. None keeps every pair."""
    if right == 0:
        return causal if left < 0 else partial(causal_window, left + 1)
    if right < 0:
        return None if left < 0 else partial(not_before, left)
    after = partial(not_after, right)
    return after if left < 0 else partial(both, partial(not_before, left), after)


def two_sided_window(size: int, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (q - k).abs() < size


def sinks(count: int, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (k < count) & (k <= q)


def prefix_lm(length: int | Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    keep: Tensor = (k < _of_sequence(length, b)) | (k <= q)
    return keep


def documents(ids: Tensor, key_ids: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return _row_at(ids, b, q) == _row_at(key_ids, b, k)


def key_padding(is_token: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return _row_at(is_token, b, k)


def at_positions(
    mask_mod: MaskMod, positions: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    return mask_mod(b, h, _row_at(positions, b, q).long(), _row_at(positions, b, k).long())


def neighbourhood(
    shape: list[int], window: list[int], inward: bool, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    def near(q: Tensor, k: Tensor, size: int, extent: int) -> Tensor:
        first = q - size // 2
        if inward:
            first = first.clamp(0, extent - size)
        return (first <= k) & (k < first + size)

    (height, width), (rows, columns) = shape, window
    q, k = inside(q, height * width), inside(k, height * width)
    return near(q // width, k // width, rows, height) & near(q % width, k % width, columns, width)


def shifted_mask(
    mask_mod: MaskMod, offset: int | Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    return mask_mod(b, h, q + _of_sequence(offset, b), k)


def shifted_score(
    mod: ScoreMod, offset: int | Tensor, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    return mod(score, b, h, q + _of_sequence(offset, b), k)


def chain(
    score_mods: Sequence[ScoreMod], score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    for score_mod in score_mods:
        score = score_mod(score, b, h, q, k)
    return score


def alibi(slopes: Tensor, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return score - slopes[h] * (q - k).abs()


def geometric_alibi(
    regular: int, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    """Heads beyond `regular`, a power of two, take the slopes between those of the others."""
    step = torch.where(h < regular, h + 1.0, h - (regular - 0.5))
    return score - torch.exp2(step * (-8 / regular)) * (q - k).abs()


def for_heads(
    heads: int, mod: ScoreMod, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    return mod(score, b, inside(h, heads), q, k)


def soft_cap(cap: float, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return cap * torch.tanh(score * (1 / cap))


def relative_bias(
    table: Tensor, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    return score + _row_at(table, h, _entry_of(k - q, table))


def bucketed_bias(
    table: Tensor, buckets: Tensor, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    # The clamp changes nothing, but lets the host prove that the bucket is inside the table.
    return score + table[buckets[_entry_of(k - q, buckets)].clamp(0, table.size(0) - 1), h]


def _entry_of(distance: Tensor, table: Tensor) -> Tensor:
    """The middle of a table's last dimension is for a distance of zero."""
    reach = table.size(-1) // 2
    return distance.clamp(-reach, reach) + reach


def _row_at(table: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return table[column] if table.dim() == 1 else table[row, column]


def _of_sequence(value: int | Tensor, b: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    element = value[b] if value.dim() else value + torch.zeros_like(b)
    # Known bounds let the compiler move it across a comparison, away from the distance.
    return element.long().clamp(_INT32.min, _INT32.max)
