"""Of flash-attn's other operators, the one that attention needs."""

from . import triton

__all__ = ["triton"]
