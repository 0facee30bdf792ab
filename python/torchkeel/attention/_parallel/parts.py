"""What both ways of sharding attention need to run a kernel on one part of the whole call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchkeel.attention._tracer import MaskMod, Mods

Indices = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


def reindexed(mods: Mods, whole: Indices) -> Mods:
    """`mods`, seeing `whole(b, h, q, k)` in place of the kernel's own indices."""
    score_mod = mods.score

    def mask(mask_mod: MaskMod | None) -> MaskMod | None:
        return None if mask_mod is None else lambda b, h, q, k: mask_mod(*whole(b, h, q, k))

    return Mods(
        None if score_mod is None else lambda s, b, h, q, k: score_mod(s, *whole(b, h, q, k)),
        mask(mods.mask),
        mask(mods.extra_mask),
    )


def describe_attention(mods: Mods, arguments: tuple[Any, ...], dropout_p: float) -> dict[str, Any]:
    """What the ranks must agree on, given the whole call's arguments as the operator takes them."""
    query, key, value, scale, states, *block_size = arguments
    facts: dict[str, Any] = {}
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        facts[f"the whole {name}'s shape"] = list(tensor.shape)
        facts[f"the {name}'s dtype"] = tensor.dtype
    return facts | {
        "the kind of device": query.device.type,
        "scale": float(scale),
        "dropout_p": float(dropout_p),
        "block_mask's blocks": None if states is None else (list(states.shape), block_size),
        "whether there is a score_mod": mods.score is not None,
        "the number of masks": (mods.mask is not None) + (mods.extra_mask is not None),
    }
