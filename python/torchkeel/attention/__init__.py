"""Programmable attention, with the names and signatures of `torch.nn.attention.flex_attention`."""

from typing import TYPE_CHECKING, Any

from . import mods
from ._attention import AuxOutput, AuxRequest, FlexKernelOptions, explain, flex_attention
from ._block_mask import BlockMask, noop_mask
from ._decode import decode
from ._explanation import Explanation
from ._masks import and_masks, create_block_mask, create_mask, or_masks
from ._paged_cache import PagedCache
from ._sdpa import scaled_dot_product_attention
from ._sdpa_switch import use_for_sdpa
from ._tracer import TraceError
from ._varlen import varlen_attn

if TYPE_CHECKING:
    from ._parallel.context_parallel import context_parallel_attention

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "Explanation",
    "FlexKernelOptions",
    "PagedCache",
    "TraceError",
    "and_masks",
    "context_parallel_attention",
    "create_block_mask",
    "create_mask",
    "decode",
    "explain",
    "flex_attention",
    "mods",
    "noop_mask",
    "or_masks",
    "scaled_dot_product_attention",
    "use_for_sdpa",
    "varlen_attn",
]


def __getattr__(name: str) -> Any:
    if name == "context_parallel_attention":  # Only its users need torch.distributed.
        from ._parallel.context_parallel import context_parallel_attention

        return context_parallel_attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
