"""The cache of compiled GPU kernels. See docs/reference/kernel-cache.md."""

from ._contents import Entry, clear, entries, folder, share
from ._filling import FAMILIES, fill, recompile

__all__ = ["FAMILIES", "Entry", "clear", "entries", "fill", "folder", "recompile", "share"]
