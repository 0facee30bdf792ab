"""Of flash-attn's layers, the one that attention needs."""

from . import rotary

__all__ = ["rotary"]
