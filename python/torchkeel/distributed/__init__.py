"""Attention and sparse layers over many GPUs, on `torch.distributed`."""

from typing import TYPE_CHECKING, Any

from torchkeel._ranks.agreement import get_rank_checks, set_rank_checks
from torchkeel.attention._parallel.context_parallel import context_parallel_attention

from ._layout import SequenceLayout

if TYPE_CHECKING:
    from ._sharded_linear import ColwiseParallel, RowwiseParallel

__all__ = [
    "ColwiseParallel",
    "RowwiseParallel",
    "SequenceLayout",
    "context_parallel_attention",
    "get_rank_checks",
    "set_rank_checks",
]


def __getattr__(name: str) -> Any:
    if name in ("ColwiseParallel", "RowwiseParallel"):
        from . import _sharded_linear  # It imports DTensor, which takes seconds.

        return getattr(_sharded_linear, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
