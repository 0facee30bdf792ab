"""Takes a mask function of transformers apart into a window, sequence ids and whatever is left."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.attention._tracer import MaskMod

_MODULE = "transformers.masking_utils"
_DYNAMO_READS_CLOSURES = torch.__version__ >= "2.16"


class Terms(NamedTuple):
    """A mask taken apart. It keeps the pairs that all three keep."""

    window: tuple[int, int] = (-1, -1)  # As `varlen_attn` takes it.
    sequence_ids: tuple[Tensor, ...] = ()  # Each is [batch, tokens]. A pair's must be equal.
    others: tuple[MaskMod, ...] = ()

    def is_window(self) -> bool:
        return len(self.sequence_ids) == len(self.others) == 0

    def both(self, other: "Terms") -> "Terms":
        left, right = (
            max(a, b) if a < 0 or b < 0 else min(a, b)
            for a, b in zip(self.window, other.window, strict=True)
        )
        ids, others = self.sequence_ids + other.sequence_ids, self.others + other.others
        return Terms((left, right), ids, others)


def take_apart(function: Any) -> Terms:
    """transformers gives a mask only as nested closures. An unknown one stays as it is."""
    maker, captured = _origin(function)
    if maker == "causal_mask_function":
        return Terms(window=(-1, 0))
    if maker == "bidirectional_mask_function":
        return Terms()
    if maker == "sliding_window_overlay" and captured.get("sliding_window", 0) > 0:
        return Terms(window=(captured["sliding_window"] - 1, -1))
    if maker == "packed_sequence_mask_function" and "packed_sequence_mask" in captured:
        return Terms(sequence_ids=(captured["packed_sequence_mask"],))
    if maker == "and_masks" and "mask_functions" in captured:
        return functools.reduce(Terms.both, map(take_apart, captured["mask_functions"]), Terms())
    if maker == "remap_positions_for_packed_sequence" and "mask_function" in captured:
        # Positions rise by one within a packed sequence, so a window stays the same.
        terms = take_apart(captured["mask_function"])
        if terms.is_window():
            return terms
    return Terms(others=(function,))


def _origin(function: Any) -> tuple[str, dict[str, Any]]:
    """The function of transformers that is or that made `function`, and what it captured."""
    if not _DYNAMO_READS_CLOSURES and torch.compiler.is_dynamo_compiling():
        from ._dynamo_closures import describe

        module, name, names, values = describe(function)
    elif inspect.isfunction(function):
        module, name = function.__module__, function.__qualname__
        names = function.__code__.co_freevars
        values = [cell.cell_contents for cell in function.__closure__ or ()]
    else:
        return "", {}
    maker = name.partition(".")[0] if module == _MODULE else ""
    return maker, dict(zip(names, values, strict=True))
