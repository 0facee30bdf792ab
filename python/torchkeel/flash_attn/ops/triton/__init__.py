"""The import path that programs use for flash-attn's rotary kernel. It needs no Triton here."""

from . import rotary

__all__ = ["rotary"]
