"""The cache of compiled GPU kernels. See docs/guides/long-jobs.md."""

from ._contents import Entry, clear, entries, folder, share
from ._filling import FAMILIES, fill, recompile

__all__ = ["FAMILIES", "Entry", "clear", "entries", "fill", "folder", "recompile", "share"]
